#include "cpu/runtime/scan.h"

#include <algorithm>
#include <array>
#include <functional>
#include <numeric>
#include <vector>

#include "support/rounding.h"

namespace quickmatch::cpu {
namespace {

constexpr int kChains = 4;  // independent ones, which cover the latency of an addition
constexpr int64_t kMinTermsPerThread = 16384;
constexpr int64_t kEnoughRows = 64;     // to share among threads as they are
constexpr int64_t kRangeLength = 4000;  // not a power of two, whose streams would share cache sets

// Each row is cut into `ranges` of about the same length.
struct Ranges {
  int64_t rows;
  int64_t length;
  int64_t ranges;

  int64_t count() const { return rows * ranges; }
  int64_t start(int64_t index) const {
    if (ranges == 1) return index * length;
    return index / ranges * length + index % ranges * (length / ranges);
  }
};

template <typename Sum, typename Combine>
constexpr auto kIdentity = static_cast<Sum>(std::is_same_v<Combine, std::plus<>> ? -0.0 : 1.0);

// Combines each of N ranges from `first` into its entry of `totals`, and calls visit(place, total)
// along the way. Whole rows have no totals.
template <int N, typename Sum, typename Term, typename Combine, typename Visit>
void walk(const Ranges& all, int64_t first, const Term* terms, Sum* totals, Visit visit) {
  std::array<int64_t, N> starts{};
  std::array<Sum, N> sums{};
  for (int chain = 0; chain < N; ++chain) {
    starts[chain] = all.start(first + chain);
    sums[chain] = all.ranges == 1 ? kIdentity<Sum, Combine> : totals[first + chain];
  }
  const auto step = [&](Sum& sum, int64_t place) {
    sum = Combine()(sum, static_cast<Sum>(terms[place]));
    visit(place, sum);
  };
  const int64_t shortest = all.ranges == 1 ? all.length : all.length / all.ranges;
  for (int64_t at = 0; at < shortest; ++at) {
#pragma GCC unroll 4
    for (int chain = 0; chain < N; ++chain) step(sums[chain], starts[chain] + at);
  }
#pragma GCC unroll 4
  for (int chain = 0; chain < N; ++chain) {
    const int64_t end = all.start(first + chain + 1);
    for (int64_t place = starts[chain] + shortest; place < end; ++place) step(sums[chain], place);
    if (all.ranges > 1) totals[first + chain] = sums[chain];
  }
}

template <typename Combine, typename Sum, typename Term, typename Visit>
void walk_all(const Ranges& all, const Term* terms, Sum* totals, const ThreadPool& pool,
              Visit visit) {
  const int64_t count = all.count();
  const auto threads = static_cast<int>(std::clamp<int64_t>(
      std::min(count, all.rows * all.length / kMinTermsPerThread), 1, std::max(1, pool.size())));
  const auto work = [&](int thread) {
    int64_t next = count * thread / threads;
    const int64_t end = count * (thread + 1) / threads;
    for (; next + kChains <= end; next += kChains)
      walk<kChains, Sum, Term, Combine>(all, next, terms, totals, visit);
    for (; next < end; ++next) walk<1, Sum, Term, Combine>(all, next, terms, totals, visit);
  };
  threads == 1 ? work(0) : pool.run(threads, work);
}

template <typename Term, typename Sum, typename Combine>
void scan_as(const RowScan& scan, const Term* terms, Term* results, const ThreadPool& pool) {
  constexpr bool kAdds = std::is_same_v<Combine, std::plus<>>;
  const Sum identity = kIdentity<Sum, Combine>;
  // In another order, other floats could overflow, or round in a way that shows.
  constexpr bool kMayReorder = std::is_integral_v<Sum> || (kAdds && sizeof(Sum) > sizeof(Term));
  const bool splits = kMayReorder && scan.rows < kEnoughRows;
  const Ranges all{scan.rows, scan.length, splits ? divide_up(scan.length, kRangeLength) : 1};

  std::vector<Sum> totals(all.ranges > 1 ? all.count() : 0, identity);
  if (all.ranges > 1) {
    walk_all<Combine>(all, terms, totals.data(), pool, [](int64_t /*place*/, Sum /*total*/) {});
    for (auto row = totals.begin(); row != totals.end(); row += all.ranges)
      std::exclusive_scan(row, row + all.ranges, row, identity, Combine());
  }
  walk_all<Combine>(all, terms, totals.data(), pool, [results](int64_t place, Sum total) {
    results[place] = static_cast<Term>(total);
  });
}

template <typename Term, typename Sum>
void scan_with(const RowScan& scan, const void* terms, void* results, const ThreadPool& pool) {
  const auto run = scan.combiner == Combiner::Add ? scan_as<Term, Sum, std::plus<>>
                                                  : scan_as<Term, Sum, std::multiplies<>>;
  run(scan, static_cast<const Term*>(terms), static_cast<Term*>(results), pool);
}

}  // namespace

void scan_rows(const RowScan& scan, const void* terms, void* results, const ThreadPool& pool) {
  if (scan.dtype == DType::I64) return scan_with<uint64_t, uint64_t>(scan, terms, results, pool);
  if (scan.dtype == DType::F64) return scan_with<double, double>(scan, terms, results, pool);
  if (scan.is_widened) return scan_with<float, double>(scan, terms, results, pool);
  scan_with<float, float>(scan, terms, results, pool);
}

}  // namespace quickmatch::cpu
