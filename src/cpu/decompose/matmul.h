// Matmuls, and contractions in general, as sums over the product of two strided views.
#pragma once

#include <array>

#include "ir/builder.h"

namespace quickmatch::cpu {

// The loops of a contraction, with the stride that each takes through the two operands.
class Contraction {
 public:
  Contraction(Value a, Value b) : operands_{a, b} {}

  void add(int64_t extent, int64_t in_a, int64_t in_b);
  void start_at(int64_t in_a, int64_t in_b);
  // The sum of the products over the last few loops. It will be stored in the order of the others,
  // so the last of those should be long.
  Value sum_last(int summed) const;

 private:
  std::array<Value, 2> operands_;
  std::array<Window, 2> windows_;
};

// As `dot`, except that only b's batch dimensions broadcast. With `rows_at`, the result is stored
// with its rows before that batch dimension.
Value multiply_matrices(Value a, Value b, int rows_at = -1);

}  // namespace quickmatch::cpu
