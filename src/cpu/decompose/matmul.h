// Matmuls, and contractions in general, as sums over the product of two strided views.
#pragma once

#include <array>

#include "cpu/target/target.h"
#include "ir/builder.h"

namespace quickmatch::cpu {

struct MatmulSize {
  int64_t rows;
  int64_t columns;
  int64_t depth;
};

// Whether operands of this half type are worth keeping so, for a dot instruction of the target.
bool stays_narrow(DType dtype, MatmulSize size, const Target& target);

// The operands in the type to multiply them in: b's if it stays narrow, or else the accumulator's.
std::pair<Value, Value> factors_for(Value a, Value b, MatmulSize size, const Target& target);

// The loops of a contraction, with the stride that each takes through the two operands.
class Contraction {
 public:
  Contraction(Value a, Value b) : operands_{a, b} {}

  // As `dot`, except that only b's batch dimensions broadcast. The loops are those of the batch,
  // the columns and the sum, with the rows before batch dimension `rows_at`, or else after them
  // all.
  static Contraction of_matmul(Value a, Value b, int rows_at = -1);

  const std::array<Window, 2>& windows() const { return windows_; }
  void add(int64_t extent, int64_t in_a, int64_t in_b);
  void start_at(int64_t in_a, int64_t in_b);
  // The sum of the products over the last few loops. It will be stored in the order of the others,
  // so the last of those should be long.
  Value sum_last(int summed) const;

 private:
  Value sum_whole(int summed) const;

  std::array<Value, 2> operands_;
  std::array<Window, 2> windows_;
};

// As `dot`, with the loops of Contraction::of_matmul, in whose order the result is stored.
Value multiply_matrices(Value a, Value b, const Target& target, int rows_at = -1);

// Dot instructions take halves in pairs, so a large matmul with an odd depth gets a term of zeros.
std::pair<Value, Value> with_even_depth(Value a, Value b, const Target& target);

}  // namespace quickmatch::cpu
