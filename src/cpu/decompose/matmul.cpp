#include "cpu/decompose/matmul.h"

#include <numeric>

#include "cpu/decompose/reduction.h"

namespace quickmatch::cpu {

void Contraction::add(int64_t extent, int64_t in_a, int64_t in_b) {
  for (Window& window : windows_) window.shape.push_back(extent);
  windows_[0].strides.push_back(in_a);
  windows_[1].strides.push_back(in_b);
}

void Contraction::start_at(int64_t in_a, int64_t in_b) {
  windows_[0].offset += in_a;
  windows_[1].offset += in_b;
}

Value Contraction::sum_last(int summed) const {
  const Value a = view(operands_[0], windows_[0]);
  const Value b = view(operands_[1], windows_[1]);
  constexpr int64_t kResultsToTile = 32;
  Dims dims(summed);
  std::iota(dims.begin(), dims.end(), a.rank() - summed);
  // A register tile's sums are split into ranges by its schedule instead.
  const bool is_tiled =
      a.elements() >= kResultsToTile * product(DimsRef(a.node().type.shape).take_back(summed));
  return is_tiled ? sum(a * b, dims) : reduce_in_steps(a * b, Combiner::Add, dims);
}

Value multiply_matrices(Value a, Value b, int rows_at) {
  const int rank = a.rank();
  const int batch_rank = rank - 2;
  if (rows_at < 0) rows_at = batch_rank;
  const Dims in_a = row_major_strides(a.node().type.shape);
  const Dims in_b = row_major_strides(b.node().type.shape);
  Contraction loops(a, b);
  Dims order(rank);
  for (int dim = 0; dim <= batch_rank; ++dim) {
    if (dim == rows_at) loops.add(a.size(rank - 2), in_a[rank - 2], 0);
    if (dim < batch_rank) loops.add(a.size(dim), in_a[dim], b.size(dim) == 1 ? 0 : in_b[dim]);
    order[dim] = dim == batch_rank ? rows_at : dim + (dim >= rows_at ? 1 : 0);
  }
  loops.add(b.size(rank - 1), 0, 1);
  loops.add(a.size(rank - 1), 1, in_b[rank - 2]);
  order.back() = rank - 1;
  const Value result = loops.sum_last(1);
  return rows_at == batch_rank ? result : permute(result, order);
}

}  // namespace quickmatch::cpu
