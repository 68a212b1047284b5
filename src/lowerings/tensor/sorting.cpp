// Sorting, top-k, set membership and histograms.
#include <cmath>
#include <limits>
#include "lowerings/promotion.h"
#include "lowerings/shapes.h"

namespace quickmatch::lowering {
namespace {

// Unsigned integers in eager's order: both zeros are equal, and so are all NaNs, which come last.
Value sort_keys(Value x) {
  const bool is_wide = size_of(x.dtype()) == 8;
  const DType word = is_wide ? DType::U64 : DType::U32;
  const uint64_t sign = uint64_t{1} << (8 * size_of(word) - 1);
  if (!is_float(x.dtype()))
    return is_signed(x.dtype()) ? convert(x, word) + sign : convert(x, word);
  const Value bits = bitcast(widen(x), {word, x.shape()});
  const uint64_t infinity = sign - (uint64_t{1} << (is_wide ? 52 : 23));
  const Value size = bits & (sign - 1);
  return where(size > infinity, 2 * sign - 1, where(bits >= sign, sign - size, sign + size));
}

std::array<Value, 2> first_in_order(Value input, int64_t dim, int64_t count, bool is_descending,
                                    SortOrder order) {
  const Value x = at_least_1d(input);
  const Value rows = move_dim(x, dim, x.rank() - 1);
  const Dims shape = with_size(rows.shape(), x.rank() - 1, count);
  const Value matrix = reshape(rows, {product(DimsRef(shape).drop_back()), x.size(dim)});
  const Value keys = sort_keys(matrix);
  const Value positions = argsort(is_descending ? ~keys : keys, count, order);
  std::array results = {gather(matrix, {iota(x.graph(), positions.shape(), 0), positions}),
                        positions};
  for (Value& each : results) {
    each = move_dim(reshape(each, shape), x.rank() - 1, dim);
    if (input.rank() == 0) each = reshape(each, {});
  }
  return results;
}

const Registrar sorting([] {
  lower("sort.stable",
        [](Call& call, Value x, std::optional<bool> is_stable, int64_t dim, bool is_descending) {
          dim = wrap_dim(dim, x.rank());
          // Eager sorts a long vector of integers by radix, which is stable whatever was asked.
          const bool is_by_radix = x.rank() == 1 && x.elements() >= 32768 && !is_descending &&
                                   !is_float(x.dtype()) && x.dtype() != DType::Bool;
          call.prefer_cpu_kernel_if(is_by_radix);  // its threads share the one row
          return first_in_order(
              x, dim, at_least_1d(x).size(dim), is_descending,
              is_stable.value_or(false) || is_by_radix ? SortOrder::Stable : SortOrder::Unstable);
        });
  lower("isin.Tensor_Tensor", [](Call& call, const Tensor& x, const Tensor& set,
                                 Unused /*assume_unique*/, bool inverts) {
    constexpr int64_t kMaxComparisons = 256;  // for each element; beyond this, sorting is faster
    decline_unless(set.elements() <= kMaxComparisons, "its set is large");
    const Math math(call, Domain::Numbers, {x, set});
    decline_unless(x.dtype() == set.dtype() || (is_integer(x.dtype()) && is_integer(set.dtype()) &&
                                                x.rank() > 0 && set.rank() > 0),
                   "its operands have different element types");
    const Value is_equal = equal(unsqueeze(math(x), x.rank()), flattened(math(set)));
    const Value found = reduce(is_equal, Combiner::Max, {x.rank()});
    return inverts ? ~found : found;
  });
  lower("histc", [](Call& call, Value x, int64_t bins, double low, double high) {
    constexpr int64_t kMaxExactCount = 1 << 24;
    decline_unless(bins > 0 && low < high && std::isfinite(high - low),
                   "its range comes from the data");
    decline_unless(is_float(x.dtype()) && !is_half(x.dtype()) && x.elements() <= kMaxExactCount &&
                       static_cast<float>(low) == low && static_cast<float>(high) == high &&
                       high - low < std::numeric_limits<float>::max() / static_cast<double>(bins),
                   "its counts or its bounds would be rounded");
    decline_unless_out_is(call, x.dtype());
    x = flattened(x);
    const Value is_counted = (x >= low) & (x <= high);
    const Value place = where(is_counted, (x - low) * bins / (high - low), 0);
    return scatter(full(x.graph(), {x.dtype(), {bins}}, 0), {convert(place, DType::I64)},
                   convert(is_counted, x.dtype()), Combiner::Add);
  });
  lower("topk", [](Value x, int64_t count, int64_t dim, bool is_largest, bool is_sorted) {
    decline_unless(is_float(x.dtype()) || is_signed(x.dtype()) || x.dtype() == DType::U8);
    decline_unless(x.rank() > 0 || count == 1, "it picks no element of a scalar");
    return first_in_order(x, wrap_dim(dim, x.rank()), count, is_largest,
                          is_sorted ? SortOrder::TopSorted : SortOrder::TopUnsorted);
  });
});

}  // namespace
}  // namespace quickmatch::lowering
