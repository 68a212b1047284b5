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

}  // namespace

std::atomic<int64_t>& counter(std::string_view name) {
  const std::scoped_lock lock(registry().mutex);
  return entry(registry().counters, name);
}

void add_sample(std::string_view name, double value) {
  const std::chrono::duration<double> now = std::chrono::system_clock::now().time_since_epoch();
  const std::scoped_lock lock(registry().mutex);
  Metric& metric = entry(registry().metrics, name);
  ++metric.count;
  metric.total += value;
  metric.samples.push_back({now.count(), value});
  if (metric.samples.size() > kSamplesKept) metric.samples.pop_front();
}

Timed::~Timed() {
  const std::chrono::duration<double, std::nano> elapsed =
      std::chrono::steady_clock::now() - start_;
  add_sample(name_, elapsed.count());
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
  const std::scoped_lock lock(registry().mutex);
  return registry().metrics;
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
