// Quicksort and quickselect with no branch on a comparison.
//
// They leave equal keys where libstdc++'s std::sort and std::nth_element do, which PyTorch's CPU
// kernels call: the pivots and the swaps are the same. But a partition compares a block of keys at
// a time, into a mask, so it seldom waits for a mispredicted branch.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>
#include <span>

namespace quickmatch::cpu {

inline constexpr auto kHasLessKey = [](const auto& a, const auto& b) { return a.key < b.key; };

// An Item has an unsigned `key`.
template <typename Item>
class Quicksort {
 public:
  using Key = decltype(Item::key);
  using Items = std::span<Item>;

  static constexpr size_t kMaxStable =
      16;  // so few items are not partitioned, and keep their order

  static void sort(Items items) { sort(items, depth_limit(items)); }

  // Puts the item that belongs at `place` there, with none greater before it and none less after.
  static void select(Items items, size_t place) {
    constexpr size_t kMaxUnpartitioned = 3;
    for (int depth = depth_limit(items); items.size() > kMaxUnpartitioned; --depth) {
      if (depth == 0) return select_by_heap(items, place);
      const size_t cut = partition(items);
      const size_t skipped = cut <= place ? cut : 0;
      items = items.subspan(skipped, cut <= place ? items.size() - cut : cut);
      place -= skipped;
    }
    sort_by_rank<kMaxUnpartitioned + 1>(items);
  }

 private:
  static constexpr size_t kBlock = 64;

  static int depth_limit(Items items) {
    return 2 * (static_cast<int>(std::bit_width(items.size())) - 1);
  }

  static void sort(Items items, int depth) {
    for (; items.size() > kMaxStable; --depth) {
      if (depth == 0)
        return std::partial_sort(items.begin(), items.end(), items.end(), kHasLessKey);
      const size_t cut = partition(items);
      sort(items.subspan(cut), depth - 1);
      items = items.first(cut);
    }
    items.size() <= kMaxStable / 2 ? sort_by_rank<kMaxStable / 2>(items)
                                   : sort_by_rank<kMaxStable>(items);
  }

  static void select_by_heap(Items items, size_t place) {
    const auto end = items.begin() + place + 1;
    std::make_heap(items.begin(), end, kHasLessKey);
    for (auto next = end; next != items.end(); ++next) {
      if (next->key >= items[0].key) continue;
      std::iter_swap(next, end);
      std::pop_heap(items.begin(), end + 1, kHasLessKey);
      std::iter_swap(next, end);
    }
    std::swap(items[0], items[place]);
  }

  // A stable sort of at most kWidth items, which counts those that come before each.
  template <size_t kWidth>
  static void sort_by_rank(Items items) {
    if (items.size() < 2) return;
    const size_t last = items.size() - 1;
    std::array<Item, kWidth> from;  // NOLINT(*-member-init)
    std::array<Key, kWidth> keys;   // NOLINT(*-member-init)
    std::array<Key, kWidth> ranks{};
    for (size_t at = 0; at < kWidth; ++at) keys[at] = (from[at] = items[std::min(at, last)]).key;
    for (Key other = 0; other <= last; ++other) {
      const Key key = keys[other];
      for (Key at = 0; at < kWidth; ++at)
        ranks[at] += (key < keys[at]) | ((key == keys[at]) & (other < at));
    }
    for (size_t at = 0; at <= last; ++at) items[ranks[at]] = from[at];
  }

  // The median of the second, the middle and the last item.
  static size_t pivot_of(Items items) {
    const std::array<size_t, 3> places = {1, items.size() / 2, items.size() - 1};
    const Key a = items[places[0]].key;
    const Key b = items[places[1]].key;
    const Key c = items[places[2]].key;
    const bool takes_middle = ((a < b) & (b < c)) | ((a >= b) & (a >= c) & (b >= c));
    const bool takes_last = ((a < b) & (b >= c) & (a < c)) | ((a >= b) & (a >= c) & (b < c));
    return places[int{takes_middle} + 2 * int{takes_last}];
  }

  // Hoare's partition. Returns where the greater part begins. Between the two scans nothing has
  // moved, so no mask is stale there.
  static size_t partition(Items items) {
    std::swap(items[0], items[pivot_of(items)]);
    const Key pivot = items[0].key;
    uint64_t highs = 0;  // bit i is for the item at high_start + i
    uint64_t lows = 0;   // and for the one at low_start - i
    size_t high_start = 1 - kBlock;
    size_t low_start = items.size() - 1 + kBlock;
    for (size_t cut = items.size();; highs &= highs - 1, lows &= lows - 1) {
      while (highs == 0) {
        high_start += kBlock;
        if (high_start >= cut) return cut;
        for (size_t at = std::min(high_start + kBlock, cut); at-- > high_start;)
          highs = 2 * highs + (items[at].key >= pivot);
      }
      const size_t high = high_start + std::countr_zero(highs);
      while (lows == 0) {
        if (low_start <= high + kBlock) return std::min(high, cut);
        low_start -= kBlock;
        for (size_t at = low_start + 1 - std::min(kBlock, low_start - high); at <= low_start; ++at)
          lows = 2 * lows + (items[at].key <= pivot);
      }
      const size_t low = low_start - std::countr_zero(lows);
      if (high >= low) return std::min(high, cut);
      std::swap(items[high], items[low]);
      cut = low;
    }
  }
};

}  // namespace quickmatch::cpu
