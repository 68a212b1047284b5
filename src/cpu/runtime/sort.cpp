#include "cpu/runtime/sort.h"

#include <algorithm>
#include <array>
#include <bit>
#include <numeric>
#include <span>

#include "support/allocator.h"
#include "support/rounding.h"

namespace quickmatch::cpu {
namespace {

constexpr int64_t kMinKeysPerThread = 4096;
constexpr size_t kMinRadixKeys = 96;        // fewer do not repay clearing the counts
constexpr size_t kMinWideDigitKeys = 2048;  // likewise, for the widest digits

constexpr int kMaxDigitBits = 11;  // their counts, and a line of each bucket, stay in cache

template <typename Key, typename Position>
struct Entry {
  Key key;
  Position position;

  auto operator<=>(const Entry&) const = default;
};

constexpr auto kHasLessKey = [](const auto& a, const auto& b) { return a.key < b.key; };

// Least significant digit first, over only the bits in which the keys differ. Returns whichever of
// the two arrays holds the result.
template <typename Item>
std::span<Item> radix_sort(std::span<Item> from, std::span<Item> to) {
  const auto [least, greatest] = std::ranges::minmax(from, {}, &Item::key);
  const auto bits = static_cast<int>(std::bit_width(greatest.key - least.key));
  if (bits == 0) return from;
  const int max_width = from.size() >= kMinWideDigitKeys ? kMaxDigitBits : 8;
  const auto width = static_cast<int>(divide_up(bits, divide_up(bits, max_width)));
  std::array<size_t, size_t{1} << kMaxDigitBits> all_starts;  // NOLINT(*-member-init)
  const std::span starts(all_starts.data(), size_t{1} << width);
  for (int shift = 0; shift < bits; shift += width) {
    const auto digit = [=, base = least.key](const Item& item) {
      return (item.key - base) >> shift & (starts.size() - 1);
    };
    std::ranges::fill(starts, 0);
    for (const Item& item : from) ++starts[digit(item)];
    std::exclusive_scan(starts.begin(), starts.end(), starts.begin(), size_t{0});
    for (const Item& item : from) to[starts[digit(item)]++] = item;
    std::swap(from, to);
  }
  return from;
}

// The steps of std::partial_sort, but a block with no key that would enter the heap is skipped
// whole.
template <typename Item, typename Key>
void select_few(std::span<const Key> keys, std::span<Item> items, size_t count) {
  constexpr size_t kBlock = 16;
  const auto entry = [&](size_t at) {
    return Item{keys[at], static_cast<decltype(Item::position)>(at)};
  };
  for (size_t at = 0; at < count; ++at) items[at] = entry(at);
  std::make_heap(items.begin(), items.begin() + count, kHasLessKey);
  for (size_t first = count; first < keys.size(); first += kBlock) {
    if (first + kBlock <= keys.size()) {
      const Key limit = items[0].key;
      Key entering = 0;
      for (size_t at = 0; at < kBlock; ++at) entering |= keys[first + at] < limit ? 1 : 0;
      if (entering == 0) continue;
    }
    for (size_t at = first; at < std::min(first + kBlock, keys.size()); ++at) {
      if (keys[at] >= items[0].key) continue;
      items[count] = entry(at);
      std::pop_heap(items.begin(), items.begin() + count + 1, kHasLessKey);
    }
  }
  std::sort_heap(items.begin(), items.begin() + count, kHasLessKey);
}

template <typename Item>
void select_many(std::span<Item> items, int64_t count, SortOrder order) {
  const auto end = items.begin() + count;
  std::nth_element(items.begin(), end - 1, items.end(), kHasLessKey);
  if (order == SortOrder::TopSorted) std::sort(items.begin(), end - 1, kHasLessKey);
}

// `items` are in the order of their positions, and `spare` has the same size. Ties waste an
// unstable radix sort, and once one row `has_ties` the next ones are expected to.
template <typename Item>
std::span<Item> sort_whole(std::span<Item> items, std::span<Item> spare, SortOrder order,
                           bool& has_ties) {
  if (items.size() >= kMinRadixKeys && !has_ties) {
    const std::span<Item> sorted = radix_sort(items, spare);
    if (order == SortOrder::Stable ||
        std::ranges::adjacent_find(sorted, {}, &Item::key) == sorted.end()) {
      return sorted;
    }
    has_ties = true;
    if (sorted.data() == items.data()) items = spare;
    for (const Item& item : sorted) items[item.position] = item;
  }
  if (order == SortOrder::Stable) {
    std::sort(items.begin(), items.end());
  } else {
    std::sort(items.begin(), items.end(), kHasLessKey);  // as PyTorch does, for the same ties
    has_ties = std::ranges::adjacent_find(items, {}, &Item::key) != items.end();
  }
  return items;
}

template <typename Key, typename Position>
void sort_all(const RowSort& sort, const Key* keys, int64_t* positions, const ThreadPool& pool) {
  using Item = Entry<Key, Position>;
  const int64_t rows = sort.keys.shape[0];
  const int64_t length = sort.keys.shape[1];
  const auto threads = static_cast<int>(
      std::clamp<int64_t>(std::min(rows, rows * length / kMinKeysPerThread), 1, pool.size()));
  const HostMemory memory = allocate(2 * length * threads * int64_t{sizeof(Item)});
  const bool selects = sort.order == SortOrder::TopSorted || sort.order == SortOrder::TopUnsorted;
  // Ties fall as they do in PyTorch because it picks among the same algorithms by this rule.
  const bool selects_few = selects && sort.count * 64 <= length;
  const auto work = [&](int thread) {
    Item* const own = static_cast<Item*>(memory.get()) + 2 * length * thread;
    bool has_ties = false;
    for (int64_t row = rows * thread / threads; row < rows * (thread + 1) / threads; ++row) {
      std::span<Item> items(own, length);
      const std::span<const Key> row_keys(keys + row * length, length);
      for (int64_t at = 0; at < length && !selects_few; ++at)
        items[at] = {row_keys[at], static_cast<Position>(at)};
      if (selects_few) {
        select_few(row_keys, items, sort.count);
      } else if (selects) {
        select_many(items, sort.count, sort.order);
      } else {
        items = sort_whole(items, std::span<Item>(own + length, length), sort.order, has_ties);
      }
      std::ranges::transform(items.first(sort.count), positions + row * sort.count,
                             &Item::position);
    }
  };
  threads == 1 ? work(0) : pool.run(threads, work);
}

}  // namespace

void sort_rows(const RowSort& sort, const void* keys, int64_t* positions, const ThreadPool& pool) {
  if (sort.count == 0) return;
  if (sort.keys.dtype == DType::U64) {
    return sort_all<uint64_t, int64_t>(sort, static_cast<const uint64_t*>(keys), positions, pool);
  }
  const auto sort_words =
      sort.keys.shape[1] > UINT32_MAX ? sort_all<uint32_t, int64_t> : sort_all<uint32_t, uint32_t>;
  sort_words(sort, static_cast<const uint32_t*>(keys), positions, pool);
}

}  // namespace quickmatch::cpu
