#include "backend/metrics.h"

#include <mutex>

namespace quickmatch {
namespace {

constexpr size_t kSamplesKept = 1024;

struct Registry {
  std::mutex mutex;
  std::map<std::string, std::atomic<int64_t>, std::less<>> counters;
  std::map<std::string, Metric, std::less<>> metrics;
};

// Never destroyed: daemon threads may still count while the process exits.
Registry& registry() {
  static auto* const instance = new Registry;
  return *instance;
}

template <typename Map>
auto& entry(Map& map, std::string_view name) {
  const auto found = map.find(name);
  return found != map.end() ? found->second : map[std::string(name)];
}

double seconds_since_epoch(auto time) {
  return std::chrono::duration<double>(time.time_since_epoch()).count();
}

}  // namespace

std::atomic<int64_t>& counter(std::string_view name) {
  const std::scoped_lock lock(registry().mutex);
  return entry(registry().counters, name);
}

// Samples are dated by the steady clock until they are read, which saves reading another clock.
Timed::~Timed() {
  const std::chrono::steady_clock::time_point end = std::chrono::steady_clock::now();
  const double nanoseconds = std::chrono::duration<double, std::nano>(end - start_).count();
  const std::scoped_lock lock(registry().mutex);
  Metric& metric = entry(registry().metrics, name_);
  ++metric.count;
  metric.total += nanoseconds;
  metric.samples.push_back({seconds_since_epoch(end), nanoseconds});
  if (metric.samples.size() > kSamplesKept) metric.samples.pop_front();
}

std::map<std::string, int64_t> counters() {
  const std::scoped_lock lock(registry().mutex);
  std::map<std::string, int64_t> result;
  for (const auto& [name, value] : registry().counters) {
    if (value != 0) result.emplace(name, value);
  }
  return result;
}

std::map<std::string, Metric, std::less<>> metrics() {
  const double shift = seconds_since_epoch(std::chrono::system_clock::now()) -
                       seconds_since_epoch(std::chrono::steady_clock::now());
  const std::scoped_lock lock(registry().mutex);
  std::map<std::string, Metric, std::less<>> result = registry().metrics;
  for (auto& [name, metric] : result) {
    for (Metric::Sample& sample : metric.samples) sample.when += shift;
  }
  return result;
}

void clear_counters() {
  const std::scoped_lock lock(registry().mutex);
  for (auto& [name, value] : registry().counters) value = 0;
}

void clear_metrics() {
  const std::scoped_lock lock(registry().mutex);
  registry().metrics.clear();
}

}  // namespace quickmatch
