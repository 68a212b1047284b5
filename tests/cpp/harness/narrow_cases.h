// Matmuls, convolutions and attention with narrow operands, spelled as the libraries spell them.
#pragma once

#include "cpu/ir/argument_bounds.h"
#include "harness/random_graph.h"

namespace quickmatch::testing {

enum class Scheme : uint8_t {
  Half,              // x . w^T
  HalfGradient,      // x^T . w, whose sum runs down the columns of both
  Convolution,       // and both of its gradients
  Attention,         // and its gradients
  IntegerMatmul,     // of signed or unsigned bytes by signed ones
  ByChannel,         // bytes times a scale for each column
  ByGroup,           // bytes or nibbles, less zero points that may be zero, times scales
  DynamicByChannel,  // the same two with activations that the graph quantizes
  DynamicByGroup,
  LookUp,              // two codes in a byte, each an index into a table, as in NF4
  HalvesOfTheColumns,  // two codes in a byte, for columns far apart, with a scale and an offset
  Transposed,          // ByGroup's weights in the gradient of the input
};
inline constexpr int kSchemeCount = static_cast<int>(Scheme::Transposed) + 1;

struct NarrowShape {
  int64_t rows;
  int64_t columns;
  int64_t depth;
  int64_t group = 32;  // which divides the depth
  DType half = DType::BF16;
  bool has_nibbles = false;
  bool has_zero_points = false;
};

// The same inputs come with any `rounding`: the type that intermediate results are rounded to. With
// the half type, that is what eager computes. With f32, it is the exact result.
RandomCase narrow_case(Scheme scheme, const NarrowShape& shape, DType rounding, uint64_t seed = 0);

// What a backend would find in the case's arguments.
cpu::ArgumentBounds bounds_of(const RandomCase& narrow);

// The root of the mean squared difference, relative to the size of `exact`.
double relative_error(const Array& actual, const Array& exact);

}  // namespace quickmatch::testing
