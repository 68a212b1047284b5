#include "cpu/decompose/matmul.h"

#include <algorithm>
#include <numeric>

#include "cpu/decompose/reduction.h"
#include "support/rounding.h"

namespace quickmatch::cpu {

namespace {

// How many results each element of an operand goes into.
int64_t reuse_of(const Window& window, int summed) {
  int64_t reuse = 1;
  for (int axis = 0; axis + summed < window.rank(); ++axis)
    reuse *= window.strides[axis] == 0 ? window.shape[axis] : 1;
  return reuse;
}

MatmulSize size_of_matmul(Value a, Value b) {
  return {product(DimsRef(a.shape()).drop_back()) / product(DimsRef(b.shape()).drop_back(2)),
          b.shape().back(), a.shape().back()};
}

}  // namespace

bool stays_narrow(DType dtype, MatmulSize size, const Target& target) {
  const Tuning::Narrow& tuning = target.tuning.narrow;
  return is_half(dtype) && target.has_dot(dtype, dtype) && size.rows > tuning.few_rows &&
         size.columns >= tuning.min_columns && size.depth % 2 == 0;
}

std::pair<Value, Value> factors_for(Value a, Value b, MatmulSize size, const Target& target) {
  const DType dtype = stays_narrow(b.dtype(), size, target) ? b.dtype() : accumulator_of(b.dtype());
  a = convert(a, dtype);
  return {a, convert(b, dtype)};
}

void Contraction::add(int64_t extent, int64_t in_a, int64_t in_b) {
  for (Window& window : windows_) window.shape.push_back(extent);
  windows_[0].strides.push_back(in_a);
  windows_[1].strides.push_back(in_b);
}

void Contraction::start_at(int64_t in_a, int64_t in_b) {
  windows_[0].offset += in_a;
  windows_[1].offset += in_b;
}

// Few results leave threads nothing to share but the sum. Its ranges depend on the shapes alone.
Value Contraction::sum_last(int summed) const {
  constexpr int64_t kMaxResults = 16384;
  constexpr int64_t kMinRange = 1024;  // terms, beside which a partial sum costs nothing
  constexpr int64_t kMaxRanges = 64;
  constexpr int64_t kMinSide = 8;
  constexpr int64_t kAlignment = 64;
  const DimsRef shape = windows_[0].shape;
  const int64_t results = product(shape.drop_back(summed));
  const int64_t terms = product(shape.take_back(summed));
  const int64_t rows = reuse_of(windows_[1], summed);
  const int64_t columns = reuse_of(windows_[0], summed);
  // An operand that streams from memory for a few rows is best read from front to back, and the
  // matmuls of a batch can be shared out as they are.
  if (results > kMaxResults || terms < 4 * kMinRange || terms * terms < kMinRange * results ||
      std::min(rows, columns) < kMinSide || rows * columns != results) {
    return sum_whole(summed);
  }
  size_t axis = shape.size() - summed;
  while (shape[axis] == 1) ++axis;
  const int64_t inner = terms / shape[axis];
  const int64_t length = round_up(divide_up(std::max(kMinRange, terms / kMaxRanges), inner),
                                  inner == 1 ? kAlignment : 1);
  // The last range takes what is left, so that it is never short.
  const int64_t count = shape[axis] / length - (shape[axis] % length == 0 ? 0 : 1);
  if (count < 2) return sum_whole(summed);
  Contraction ranges = *this;
  Contraction last = *this;
  for (size_t side = 0; side < windows_.size(); ++side) {
    Window& window = ranges.windows_[side];
    const int64_t step = length * window.strides[axis];
    window.shape[axis] = length;
    window.shape.insert(window.shape.begin(), count);
    window.strides.insert(window.strides.begin(), step);
    last.windows_[side].shape[axis] -= count * length;
    last.windows_[side].offset += count * step;
  }
  const Value total = sum(ranges.sum_whole(summed), {0});
  return count * length == shape[axis] ? total : total + last.sum_whole(summed);
}

Value Contraction::sum_whole(int summed) const {
  const Value a = view(operands_[0], windows_[0]);
  const Value b = view(operands_[1], windows_[1]);
  constexpr int64_t kResultsToTile = 32;
  Dims dims(summed);
  std::iota(dims.begin(), dims.end(), a.rank() - summed);
  // A register tile's sums are split into ranges by its schedule instead.
  const bool is_tiled =
      a.elements() >= kResultsToTile * product(DimsRef(a.node().type.shape).take_back(summed));
  const Value terms = pointwise(is_half(a.dtype()) ? Op::DotTerm : Op::Mul, {a, b});
  return is_tiled ? sum(terms, dims) : reduce_in_steps(terms, Combiner::Add, dims);
}

Contraction Contraction::of_matmul(Value a, Value b, int rows_at) {
  const int rank = a.rank();
  const int batch_rank = rank - 2;
  const Dims in_a = row_major_strides(a.node().type.shape);
  const Dims in_b = row_major_strides(b.node().type.shape);
  Contraction loops(a, b);
  for (int dim = 0; dim <= batch_rank; ++dim) {
    if (dim == (rows_at < 0 ? batch_rank : rows_at)) loops.add(a.size(rank - 2), in_a[rank - 2], 0);
    if (dim < batch_rank) loops.add(a.size(dim), in_a[dim], b.size(dim) == 1 ? 0 : in_b[dim]);
  }
  loops.add(b.size(rank - 1), 0, 1);
  loops.add(a.size(rank - 1), 1, in_b[rank - 2]);
  return loops;
}

std::pair<Value, Value> with_even_depth(Value a, Value b, const Target& target) {
  const auto [rows, columns, depth] = size_of_matmul(a, b);
  if (std::min({rows, columns, depth}) < target.tuning.narrow.min_side_to_pad ||
      !stays_narrow(b.dtype(), {rows, columns, depth + 1}, target)) {
    return {a, b};
  }
  const auto padded = [](Value x, int dim) {
    Dims after(x.rank(), 0);
    after[dim] = 1;
    return pad(x, Dims(x.rank(), 0), after, 0);
  };
  a = padded(a, a.rank() - 1);
  return {a, padded(b, b.rank() - 2)};
}

Value multiply_matrices(Value a, Value b, const Target& target, int rows_at) {
  std::tie(a, b) = factors_for(a, b, size_of_matmul(a, b), target);
  const Value result = Contraction::of_matmul(a, b, rows_at).sum_last(1);
  return rows_at < 0 ? result : move_dim(result, rows_at, a.rank() - 2);
}

}  // namespace quickmatch::cpu
