#include "lazy/trace/profiler_ranges.h"

#include <map>
#include <mutex>
#include <utility>

namespace quickmatch::lazy {
namespace {

struct Nests {
  std::mutex mutex;
  std::vector<std::vector<std::string>> names{{}};
  std::map<std::pair<uint16_t, std::string>, uint16_t> numbers;
};

Nests& nests() {
  static auto* const instance = new Nests;
  return *instance;
}

thread_local uint16_t current = 0;

}  // namespace

uint16_t current_range() { return current; }

uint16_t enter_range(const std::string& name) {
  auto& [mutex, names, numbers] = nests();
  const std::scoped_lock lock(mutex);
  if (!numbers.contains({current, name})) {
    if (names.size() > UINT16_MAX) return current;
    numbers[{current, name}] = static_cast<uint16_t>(names.size());
    std::vector<std::string> nest = names[current];
    nest.push_back(name);
    names.push_back(std::move(nest));
  }
  return std::exchange(current, numbers[{current, name}]);
}

void leave_range(uint16_t outer) { current = outer; }

std::vector<std::string> range_names(uint16_t range) {
  const std::scoped_lock lock(nests().mutex);
  return nests().names[range];
}

}  // namespace quickmatch::lazy
