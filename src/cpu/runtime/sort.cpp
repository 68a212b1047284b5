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

// Ties fall as they do in PyTorch because it picks among these standard algorithms by this rule.
template <typename Item>
void select_least(std::span<Item> items, int64_t count, SortOrder order) {
  const auto end = items.begin() + count;
  if (count * 64 <= std::ssize(items))
    return std::partial_sort(items.begin(), end, items.end(), kHasLessKey);
  std::nth_element(items.begin(), end - 1, items.end(), kHasLessKey);
  if (order == SortOrder::TopSorted) std::sort(items.begin(), end - 1, kHasLessKey);
}

// `items` are in the order of their positions, and `spare` has the same size.
template <typename Item>
std::span<Item> sort_whole(std::span<Item> items, std::span<Item> spare, SortOrder order) {
  if (items.size() >= kMinRadixKeys) {
    const std::span<Item> sorted = radix_sort(items, spare);
    if (order == SortOrder::Stable ||
        std::ranges::adjacent_find(sorted, {}, &Item::key) == sorted.end()) {
      return sorted;
    }
    if (sorted.data() == items.data()) items = spare;
    for (const Item& item : sorted) items[item.position] = item;
  }
  if (order == SortOrder::Stable) {
    std::sort(items.begin(), items.end());
  } else {
    std::sort(items.begin(), items.end(), kHasLessKey);  // as PyTorch does, for the same ties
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
  const auto work = [&](int thread) {
    Item* const own = static_cast<Item*>(memory.get()) + 2 * length * thread;
    for (int64_t row = rows * thread / threads; row < rows * (thread + 1) / threads; ++row) {
      std::span<Item> items(own, length);
      for (int64_t at = 0; at < length; ++at)
        items[at] = {keys[row * length + at], static_cast<Position>(at)};
      if (sort.order == SortOrder::TopSorted || sort.order == SortOrder::TopUnsorted) {
        select_least(items, sort.count, sort.order);
      } else {
        items = sort_whole(items, std::span<Item>(own + length, length), sort.order);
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
