// Sorting, top-k, medians, binary search, set membership and histograms.
#include <cmath>
#include <limits>

#include "lowerings/arithmetic.h"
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

// The lower median, or a NaN if there is one. Its index is where a stable sort would take it from.
std::array<Value, 2> median_along(Value input, int64_t dim, bool keep_dims) {
  decline_if_empty(input.shape());
  const Math math(Domain::Numbers, {input});
  const Value x = math(input);
  dim = wrap_dim(dim, x.rank());
  if (at_least_1d(x).size(dim) == 1) {
    const Dims shape = sum(x, reduced_dims(x, Dims{dim}), keep_dims).shape();
    return {reshape(input, shape), full(x.graph(), {DType::I64, shape}, 0)};
  }
  const int64_t before = (x.size(dim) - 1) / 2;
  constexpr int64_t kShortRow = 16;  // which is quicker to sort than to partition
  const SortOrder order = x.size(dim) <= kShortRow ? SortOrder::Stable : SortOrder::TopUnsorted;
  const Value upper = first_in_order(x, dim, x.size(dim) - before, true, order)[0];
  const Value median = reduce(upper, Combiner::Min, {dim}, true);
  Value is_tied = equal(x, median);
  Value earlier_ties = before - sum(convert(x < median, DType::I64), {dim}, true);
  if (is_float(x.dtype())) {
    is_tied = is_tied | is_nan(x);
    earlier_ties = where(is_nan(median), 0, earlier_ties);
  }
  const Value ties_so_far = scan(convert(is_tied, DType::I64), Combiner::Add, dim);
  const Value index = sum(convert(ties_so_far <= earlier_ties, DType::I64), {dim}, keep_dims);
  return {reshape(math.result(median), index.shape()), index};
}

// Eager's own steps, so that the result is the same even if a row has NaNs or is not sorted.
Value binary_search(Call& call, Value sorted, Value values, bool gives_int32, bool is_right) {
  decline_unless(sorted.rank() == 1 ||
                 (sorted.rank() > 1 && DimsRef(sorted.shape()).drop_back() ==
                                           DimsRef(at_least_1d(values).shape()).drop_back()));
  decline_unless(sorted.dtype() == values.dtype(), "its operands have different element types");
  const int64_t length = sorted.shape().back();
  decline_unless(length < std::numeric_limits<int32_t>::max() / 2, "its rows are too long");
  const DType dtype = gives_int32 ? DType::I32 : DType::I64;
  decline_unless_out_is(call, dtype);
  const Math math(Domain::Numbers, {sorted, values});
  if (sorted.elements() == 0 || values.elements() == 0)
    return full(values.graph(), {dtype, values.shape()}, 0);
  const int64_t rows = sorted.elements() / length;
  const Value table = reshape(math(sorted), {rows, length});
  const Value x = reshape(math(values), {rows, values.elements() / rows});
  const Value row = iota(x.graph(), x.shape(), 0);
  Value start = full(x.graph(), {DType::I32, x.shape()}, 0);
  Value end = full_like(start, length);
  for (int64_t left = length; left > 0; left /= 2) {
    const Value middle = shift_right(start + end, 1);
    const Value probe = gather(table, {row, minimum(middle, length - 1)});
    const Value is_before = (is_right ? probe > x : probe >= x) | (start >= end);
    start = where(is_before, start, middle + 1);
    end = where(is_before, middle, end);
  }
  return reshape(convert(start, dtype), values.shape());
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
  lower("median.dim", [](Call& call, Value x, int64_t dim, bool keep_dims) {
    decline_unless_out_is(call, x.dtype());
    return median_along(x, dim, keep_dims);
  });
  lower("median", [](Value x) { return median_along(flattened(x), 0, false)[0]; });
  lower("searchsorted.Tensor",
        [](Call& call, Value sorted, Value values, bool gives_int32, bool is_right,
           std::optional<std::string_view> side, Value sorter) {
          decline_unless(!sorter, "it is given a sorter");
          decline_unless(!side || side == "right" || (side == "left" && !is_right));
          return binary_search(call, sorted, values, gives_int32, is_right || side == "right");
        });
  lower("bucketize.Tensor",
        [](Call& call, Value values, Value boundaries, bool gives_int32, bool is_right) {
          decline_unless(boundaries.rank() == 1);
          return binary_search(call, boundaries, values, gives_int32, is_right);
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
