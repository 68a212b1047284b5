#include "lazy/trace/loop_cuts.h"

#include <algorithm>
#include <mutex>
#include <unordered_map>

#include "support/lru_cache.h"

namespace quickmatch::lazy {
namespace {

constexpr size_t kMinSegment = 48;  // calls; each segment is a run, with its fixed costs
constexpr size_t kMaxPeriod = 128;
constexpr int kMinTurns = 8;
constexpr int kPatience = 2;                            // changes of length
constexpr int64_t kMaxBytesPerCall = int64_t{8} << 10;  // with more, fusion across turns counts

bool has_small_calls(const Trace& trace) {
  int64_t bytes = 0;
  for (const TracedCall& call : trace.calls) {
    if (call.spec->subtrace || call.spec->collective) return false;
    for (const Footprint& each : call.spec->tensors) bytes += each.written ? each.bytes : 0;
  }
  return bytes <= kMaxBytesPerCall * std::ssize(trace.calls);
}

// For each position, a hash of the few calls before it, or the largest number if that is rare.
std::vector<uint64_t> marks_of(Calls calls) {
  std::vector<uint64_t> marks;
  std::unordered_map<uint64_t, int> counts;
  uint64_t history = 0;
  for (const TracedCall& call : calls) {
    marks.push_back(history);
    ++counts[history];
    history = (history << 16) + call.spec->hash;
  }
  for (uint64_t& mark : marks) mark = counts[mark] < kMinTurns ? UINT64_MAX : mark;
  return marks;
}

bool keeps_changing(uint64_t loop, size_t length) {
  struct History {
    size_t length;
    int changes;
  };
  static auto* const mutex = new std::mutex;
  static auto* const histories = new LruCache<std::string, History>({.entries = 32});
  const std::string key = std::to_string(loop);
  const std::scoped_lock lock(*mutex);
  History* const last = histories->find(key);
  if (last == nullptr) histories->insert(key, {length, 0});
  return last != nullptr && std::exchange(last->length, length) != length &&
         ++last->changes >= kPatience;
}

}  // namespace

std::vector<size_t> cut_loops(const Trace& trace) {
  const size_t count = trace.calls.size();
  if (count < 2 * kMinSegment || !has_small_calls(trace)) return {};
  const std::vector<uint64_t> marks = marks_of(trace.calls);
  const uint64_t loop = std::ranges::min(marks);
  if (loop == UINT64_MAX || !keeps_changing(loop, count)) return {};
  // The lowest mark in reach is the same point of a loop's body, wherever the search begins.
  std::vector<size_t> cuts;
  for (size_t from = kMinSegment; from < count;) {
    const auto reach = std::span(marks).subspan(from, std::min(kMaxPeriod, count - from));
    const auto first =
        std::ranges::find_if(reach, [](uint64_t mark) { return mark != UINT64_MAX; });
    const auto end = std::find(first, reach.end(), UINT64_MAX);  // of this loop
    const size_t cut = from + (std::min_element(first, end) - reach.begin());
    if (first != end) cuts.push_back(cut);
    from = cut + (first != end ? kMinSegment : 0);
  }
  return cuts;
}

}  // namespace quickmatch::lazy
