// When a thread's pending calls are flushed, and for what cause.
#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

namespace quickmatch::lazy {

enum class FlushPolicy : uint8_t {
  AsNeeded,
  AfterEachCall,
  Refused,  // any number of calls may be pending, and a graph break is an error
};

// The calling thread's policy, or else the default.
FlushPolicy flush_policy();
void set_default_flush_policy(FlushPolicy policy);
// Returns the thread's previous policy.
std::optional<FlushPolicy> set_thread_flush_policy(std::optional<FlushPolicy> policy);

struct FlushCause {
  std::string_view what;
  std::string_view operation;  // the operator that forces the flush, if any
  bool is_exempt = false;      // allowed even under FlushPolicy::Refused
};

// Names the cause of any flush in its scope, unless an outer scope does. The text must outlive it.
class FlushScope {
 public:
  explicit FlushScope(const FlushCause& cause);
  ~FlushScope();
  FlushScope(const FlushScope&) = delete;
  FlushScope& operator=(const FlushScope&) = delete;

  static const FlushCause& current();

 private:
  bool is_outermost_;
};

// Throws if this thread's policy refuses a flush for this cause.
void require_flush_allowed(const FlushCause& cause);

// Decides when to flush a program that never syncs. Pending work is measured in windows of calls or
// of uploaded bytes. From the third window on, a flush is due at the first call where the hash of
// the recent calls is no higher than its minimum in the window before. A loop of any period is
// therefore always flushed at the same point of its body, and its graphs hit the cache.
class AutoFlush {
 public:
  void hold(int64_t bytes) { bytes_ += bytes; }
  // `calls` is 1, or the length of a subtrace.
  bool is_due_after(uint64_t call_hash, int64_t calls);
  void restart() { window_ = calls_ = bytes_ = 0; }

 private:
  uint64_t history_ = 0;
  uint64_t lowest_ = 0;     // in this window
  uint64_t threshold_ = 0;  // the lowest in the previous window
  int64_t window_ = 0;
  int64_t calls_ = 0;
  int64_t bytes_ = 0;
};

}  // namespace quickmatch::lazy
