#include "cpu/decompose/attention.h"

#include <algorithm>

#include "cpu/decompose/matmul.h"
#include "cpu/fusion/inlining.h"
#include "support/rounding.h"

namespace quickmatch::cpu {
namespace {

constexpr int64_t kBlockRows = 64;
constexpr int64_t kCausalBlocks = 8;
constexpr int64_t kMaxBlockScores = 1 << 16;
// A shorter sum would be unrolled, and each length of it would need new code.
constexpr int64_t kMinRanges = kMaxUnrolledReduction + 1;
constexpr int64_t kMinRangeKeys = kMaxUnrolledReduction + 1;

// Splitting the queries into blocks is how most of the masked half is skipped.
int64_t block_rows(const AttentionInputs& inputs, bool is_gradient) {
  const int64_t queries = inputs.query.size(2);
  const int64_t rows =
      inputs.causal ? round_up(divide_up(queries, kCausalBlocks), kBlockRows) : queries;
  if (!is_gradient) return rows;
  // The keys' gradients sum over a block's queries, so a whole block's scores must fit in cache.
  const int64_t fitting = kMaxBlockScores / inputs.key.size(2) / kBlockRows * kBlockRows;
  return std::min(rows, std::max(kBlockRows, fitting));
}

// weights [batch, key heads, group, queries, keys] . values [batch, key heads, 1, keys, depth], as
// partial sums over ranges of keys. A range stays in the first-level cache while it is read for
// each block of columns, and threads share the ranges however few the heads are.
Value weigh_values_by_ranges(Value weights, Value values, const Target& target) {
  const Tuning::Streaming& tuning = target.tuning.streaming;
  const int64_t keys = values.size(3);
  const int64_t fitting = tuning.range_bytes / (values.size(4) * size_of(values.dtype()));
  const int64_t length = std::min(std::max(fitting, kMinRangeKeys), keys / (kMinRanges + 1));
  // The last range takes what is left, and so is never too short for the usual code.
  const int64_t whole = (keys / length - 1) * length;
  const auto in_ranges = [&](Value x, int dim) {
    Dims shape = x.shape();
    shape[dim] = length;
    shape.insert(shape.begin() + dim, whole / length);
    return move_dim(reshape(slice(x, dim, 0, whole), shape), dim, 2);
  };
  values = convert(values, weights.dtype());
  const Value partials =
      Contraction::of_matmul(in_ranges(weights, 4), in_ranges(values, 3)).sum_last(1);
  const Value last = Contraction::of_matmul(slice(weights, 4, whole, keys - whole),
                                            slice(values, 3, whole, keys - whole))
                         .sum_last(1);
  return sum(partials, {2}) + last;
}

}  // namespace

AttentionStyle attention_style(const Machine& machine) {
  // Results are stored with the heads of a token together, as the projections around them want.
  const auto multiply = [&machine](Value a, Value b, bool is_result) {
    const Target& target = machine.target;
    constexpr int kBeforeHeads = 1;
    const int64_t rows = a.rank() == 5 ? a.size(2) * a.size(3) : 0;
    const bool streams = rows > 0 && rows <= target.tuning.streaming.max_rows;
    const bool is_split =
        streams && machine.splits_streams(b.size(0) * b.size(1), rows,
                                          b.size(3) * b.size(4) * size_of(b.dtype()));
    if (is_result && streams && !is_split && a.size(4) >= (kMinRanges + 1) * kMinRangeKeys &&
        b.elements() > 0) {
      return weigh_values_by_ranges(a, b, target);
    }
    // A thread with one query would pack all the keys for a dot instruction, and use them once.
    if (is_split) {
      a = convert(a, accumulator_of(a.dtype()));
      b = convert(b, a.dtype());
    } else if (!is_result && is_half(a.dtype()) && streams && rows > 1 &&
               !stays_narrow(a.dtype(), {rows, b.size(4), a.size(4)}, target)) {
      // Each key meets all of these queries, which would be widened again every time.
      a = stored_row_major(convert(a, DType::F32));
    }
    return multiply_matrices(a, b, target, is_result ? kBeforeHeads : -1);
  };
  return {multiply, block_rows};
}

}  // namespace quickmatch::cpu
