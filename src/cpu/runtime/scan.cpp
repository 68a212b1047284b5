#include "cpu/runtime/scan.h"

#include <algorithm>
#include <array>
#include <limits>
#include <utility>
#include <vector>

#include "support/rounding.h"

namespace quickmatch::cpu {
namespace {

constexpr int kChains = 4;  // independent ones, which cover the latency of an addition
constexpr int64_t kMinTermsPerThread = 16384;
constexpr int64_t kEnoughRows = 64;     // to share among threads as they are
constexpr int64_t kRangeLength = 4000;  // not a power of two, whose streams would share cache sets

template <typename Number, Combiner kCombiner>
struct Monoid {
  using Sum = Number;
  using Limits = std::numeric_limits<Sum>;

  static constexpr Sum identity() {
    if (kCombiner == Combiner::Add) return static_cast<Sum>(-0.0);
    if (kCombiner == Combiner::Mul) return 1;
    if (kCombiner == Combiner::Min)
      return Limits::has_infinity ? Limits::infinity() : Limits::max();
    return Limits::has_infinity ? -Limits::infinity() : Limits::lowest();
  }

  static Sum combine(Sum total, Sum term) {
    if (kCombiner == Combiner::Add) return total + term;
    if (kCombiner == Combiner::Mul) return total * term;
    if (term != term) [[unlikely]]  // NOLINT(misc-redundant-expression): a NaN
      return term;
    return kCombiner == Combiner::Min ? std::min(total, term) : std::max(total, term);
  }
};

// Each row is cut into `ranges` of about the same length. A chain is one column of a range.
struct Ranges {
  int64_t rows;
  int64_t length;
  int64_t columns;
  int64_t ranges;

  int64_t count() const { return rows * ranges; }
  int64_t start(int64_t range) const {
    if (ranges == 1) return range * length * columns;
    return (range / ranges * length + range % ranges * (length / ranges)) * columns;
  }
};

// Walks N chains side by side for `steps` terms, and calls visit(place, total) along the way.
template <int N, typename Op, typename Term, typename Visit>
void walk(const Term* terms, int64_t first, int64_t spacing, int64_t stride, int64_t steps,
          typename Op::Sum* totals, Visit visit) {
  std::array<typename Op::Sum, N> sums{};
#pragma GCC unroll 4
  for (int chain = 0; chain < N; ++chain) sums[chain] = totals ? totals[chain] : Op::identity();
  for (int64_t at = first; at < first + steps * stride; at += stride) {
#pragma GCC unroll 4
    for (int chain = 0; chain < N; ++chain) {
      const int64_t place = at + chain * spacing;
      sums[chain] = Op::combine(sums[chain], static_cast<typename Op::Sum>(terms[place]));
      visit(place, sums[chain]);
    }
  }
#pragma GCC unroll 4
  for (int chain = 0; chain < N && totals; ++chain) totals[chain] = sums[chain];
}

// The same for any number of chains, which start `spacing` apart.
template <typename Op, typename Term, typename Visit>
void walk_each(int64_t chains, const Term* terms, int64_t first, int64_t spacing, int64_t stride,
               int64_t steps, typename Op::Sum* totals, Visit visit) {
  for (; chains >= kChains; chains -= kChains, first += kChains * spacing) {
    walk<kChains, Op>(terms, first, spacing, stride, steps, totals, visit);
    if (totals) totals += kChains;
  }
  if (chains == 3) walk<3, Op>(terms, first, spacing, stride, steps, totals, visit);
  if (chains == 2) walk<2, Op>(terms, first, spacing, stride, steps, totals, visit);
  if (chains == 1) walk<1, Op>(terms, first, spacing, stride, steps, totals, visit);
}

// Combines each chain of these ranges into its entry of `totals`. Whole rows have no totals.
template <typename Op, typename Term, typename Visit>
void walk_ranges(const Ranges& all, int64_t range, int64_t end, const Term* terms,
                 typename Op::Sum* totals, Visit visit) {
  while (range < end) {
    const int64_t first = all.start(range);
    const int64_t steps = (all.start(range + 1) - first) / all.columns;
    auto* const own = totals ? totals + range * all.columns : nullptr;
    if (all.columns > 1) {
      walk_each<Op>(all.columns, terms, first, 1, all.columns, steps, own, visit);
      ++range;
      continue;
    }
    // A row's last range may be longer than the others.
    const int64_t alike =
        all.ranges == 1 ? end - range
                        : std::clamp<int64_t>(all.ranges - 1 - range % all.ranges, 1, end - range);
    walk_each<Op>(alike, terms, first, steps, 1, steps, own, visit);
    range += alike;
  }
}

template <typename Op, typename Term, typename Visit>
void walk_all(const Ranges& all, const Term* terms, typename Op::Sum* totals,
              const ThreadPool& pool, Visit visit) {
  const int64_t count = all.count();
  const auto threads = static_cast<int>(std::clamp<int64_t>(
      std::min(count, all.start(count) / kMinTermsPerThread), 1, std::max(1, pool.size())));
  const auto work = [&](int thread) {
    walk_ranges<Op>(all, count * thread / threads, count * (thread + 1) / threads, terms, totals,
                    visit);
  };
  threads == 1 ? work(0) : pool.run(threads, work);
}

template <typename Term, typename Sum, Combiner kCombiner>
void scan_as(const RowScan& scan, const void* terms, void* results, const ThreadPool& pool) {
  using Op = Monoid<Sum, kCombiner>;
  // In another order, other floats could overflow, or round in a way that shows.
  constexpr bool kMayReorder =
      std::is_integral_v<Sum> || (kCombiner == Combiner::Add && sizeof(Sum) > sizeof(Term));
  // A max is the same in any order, and too quick for two threads to repay a second pass.
  constexpr bool kCompares = kCombiner == Combiner::Min || kCombiner == Combiner::Max;
  const bool splits = (kCompares ? pool.size() > 2 : kMayReorder) && scan.rows < kEnoughRows;
  const Ranges all{scan.rows, scan.length, scan.columns,
                   splits ? divide_up(scan.length, kRangeLength) : 1};
  const auto* const from = static_cast<const Term*>(terms);

  std::vector<Sum> totals(all.ranges > 1 ? all.count() * all.columns : 0, Op::identity());
  if (all.ranges > 1) {
    walk_all<Op>(all, from, totals.data(), pool, [](int64_t /*place*/, Sum /*total*/) {});
    std::vector<Sum> before;
    for (int64_t range = 0; range < all.count(); ++range) {
      if (range % all.ranges == 0) before.assign(all.columns, Op::identity());
      for (Sum* own = &totals[range * all.columns]; Sum & total : before) {
        total = Op::combine(total, std::exchange(*own++, total));
      }
    }
  }
  walk_all<Op>(all, from, totals.empty() ? nullptr : totals.data(), pool,
               [to = static_cast<Term*>(results)](int64_t place, Sum total) {
                 to[place] = static_cast<Term>(total);
               });
}

// Integers are compared as signed, and wrap around as unsigned.
template <typename Term, typename Sum, typename Compared = Term>
void scan_with(const RowScan& scan, const void* terms, void* results, const ThreadPool& pool) {
  using enum Combiner;
  const auto run = scan.combiner == Add   ? scan_as<Term, Sum, Add>
                   : scan.combiner == Mul ? scan_as<Term, Sum, Mul>
                   : scan.combiner == Min ? scan_as<Compared, Compared, Min>
                                          : scan_as<Compared, Compared, Max>;
  run(scan, terms, results, pool);
}

}  // namespace

void scan_rows(const RowScan& scan, const void* terms, void* results, const ThreadPool& pool) {
  if (scan.dtype == DType::I64)
    return scan_with<uint64_t, uint64_t, int64_t>(scan, terms, results, pool);
  if (scan.dtype == DType::F64) return scan_with<double, double>(scan, terms, results, pool);
  if (scan.is_widened) return scan_with<float, double>(scan, terms, results, pool);
  scan_with<float, float>(scan, terms, results, pool);
}

}  // namespace quickmatch::cpu
