// Named counters and timings for the whole process. Safe to use from any thread.
#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>
#include <deque>
#include <map>
#include <string>
#include <string_view>

#include "backend/time_ledger.h"

namespace quickmatch {

// The reference stays valid for ever, so hot paths keep it in a static.
std::atomic<int64_t>& counter(std::string_view name);

struct Metric {
  struct Sample {
    double when;  // seconds since the epoch
    double value;
  };
  int64_t count = 0;
  double total = 0;
  std::deque<Sample> samples;  // the most recent ones
};

// Adds its own lifetime, in nanoseconds, to a metric, and charges it to an activity.
class Timed {
 public:
  Timed(std::string_view name, Activity activity) : charge_(activity), name_(name) {}
  ~Timed();
  Timed(const Timed&) = delete;
  Timed& operator=(const Timed&) = delete;

 private:
  Charge charge_;
  std::string_view name_;
  std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
};

std::map<std::string, int64_t> counters();  // those that are not zero
std::map<std::string, Metric, std::less<>> metrics();
void clear_counters();
void clear_metrics();

}  // namespace quickmatch
