#include "cpu/decompose/attention.h"

#include <algorithm>

#include "cpu/decompose/matmul.h"
#include "support/rounding.h"

namespace quickmatch::cpu {
namespace {

constexpr int64_t kBlockRows = 64;
constexpr int64_t kCausalBlocks = 8;
constexpr int64_t kMaxBlockScores = 1 << 16;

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

}  // namespace

AttentionStyle attention_style(const Target& target) {
  // Results are stored with the heads of a token together, as the projections around them want.
  const auto multiply = [&target](Value a, Value b, bool is_result) {
    constexpr int kBeforeHeads = 1;
    return multiply_matrices(a, b, target, is_result ? kBeforeHeads : -1);
  };
  return {multiply, block_rows};
}

}  // namespace quickmatch::cpu
