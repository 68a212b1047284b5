#include "cpu/runtime/sort.h"

#include <algorithm>
#include <array>
#include <bit>
#include <numeric>
#include <span>

#include "cpu/runtime/quicksort.h"
#include "support/allocator.h"
#include "support/rounding.h"

namespace quickmatch::cpu {
namespace {

constexpr int64_t kMinKeysPerThread = 4096;
constexpr size_t kMinRadixKeys = 96;        // fewer do not repay clearing the counts
constexpr size_t kMinWideDigitKeys = 2048;  // likewise, for the widest digits
constexpr size_t kMaxUntiedKeys = 8192;     // more floats than this usually have a tie

constexpr int kMaxDigitBits = 11;  // their counts, and a line of each bucket, stay in cache

template <typename Key, typename Position>
struct Entry {
  Key key;
  Position position;
};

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

// One thread's rows. Both of its arrays have an item for each key of a row.
template <typename Item>
class RowSorter {
 public:
  RowSorter(std::span<Item> items, std::span<Item> spare) : items_(items), spare_(spare) {}

  template <typename Key>
  std::span<Item> first_of(std::span<const Key> keys, size_t count, SortOrder order) {
    const bool selects = order == SortOrder::TopSorted || order == SortOrder::TopUnsorted;
    // Ties fall as they do in PyTorch because it picks among the same algorithms by this rule.
    if (selects && count * 64 <= keys.size()) {
      select_few(keys, items_, count);
      return items_.first(count);
    }
    fill(keys);
    if (selects) {
      Quick::select(items_, count - 1);
      if (order == SortOrder::TopSorted) Quick::sort(items_.first(count - 1));
      return items_.first(count);
    }
    if (order == SortOrder::Stable) return sorted_stably().first(count);
    // A radix sort is wasted on a row with ties, and after one the next rows are expected to.
    if (keys.size() >= kMinRadixKeys && keys.size() <= kMaxUntiedKeys && !has_ties_) {
      const std::span<Item> sorted = radix_sort(items_, spare_);
      has_ties_ = has_ties(sorted);
      if (!has_ties_) return sorted.first(count);
      fill(keys);
    }
    Quick::sort(items_);
    has_ties_ = has_ties_ && has_ties(items_);
    return items_.first(count);
  }

 private:
  using Position = decltype(Item::position);
  using Quick = Quicksort<Item>;

  static bool has_ties(std::span<Item> sorted) {
    return std::ranges::adjacent_find(sorted, {}, &Item::key) != sorted.end();
  }

  void fill(auto keys) {
    for (size_t at = 0; at < keys.size(); ++at) items_[at] = {keys[at], static_cast<Position>(at)};
  }

  std::span<Item> sorted_stably() {
    if (items_.size() >= kMinRadixKeys) return radix_sort(items_, spare_);
    Quick::sort(items_);
    for (auto run = items_.begin(); items_.size() > Quick::kMaxStable && run != items_.end();) {
      const auto end = std::ranges::find_if(run, items_.end(),
                                            [&](const Item& item) { return item.key != run->key; });
      if (end - run > 1) std::ranges::sort(run, end, {}, &Item::position);
      run = end;
    }
    return items_;
  }

  std::span<Item> items_;
  std::span<Item> spare_;
  bool has_ties_ = false;
};

template <typename Key, typename Position>
void sort_all(const RowSort& sort, const Key* keys, int64_t* positions, const ThreadPool& pool) {
  using Item = Entry<Key, Position>;
  const int64_t rows = sort.keys.shape[0];
  const int64_t length = sort.keys.shape[1];
  const auto threads = static_cast<int>(
      std::clamp<int64_t>(std::min(rows, rows * length / kMinKeysPerThread), 1, pool.size()));
  const HostMemory items = allocate(2 * length * threads * int64_t{sizeof(Item)});
  const auto work = [&](int thread) {
    Item* const own = static_cast<Item*>(items.get()) + 2 * length * thread;
    RowSorter<Item> sorter({own, own + length}, {own + length, own + 2 * length});
    for (int64_t row = rows * thread / threads; row < rows * (thread + 1) / threads; ++row) {
      const std::span<const Key> row_keys(keys + row * length, length);
      std::ranges::transform(sorter.first_of(row_keys, sort.count, sort.order),
                             positions + row * sort.count, &Item::position);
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
