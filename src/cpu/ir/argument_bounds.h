// What is known about the values of quantized weights.
#pragma once

#include <map>
#include <vector>

#include "passes/bounds.h"

namespace quickmatch::cpu {

// By the index of the argument. Libraries keep a byte for each weight of four bits, and an array of
// zeros for the zero points of a symmetric scheme, so a plan is specialized on these.
using ArgumentBounds = std::map<int64_t, Bounds>;

// The arguments from this index on have room to append to, as cpu/append.h explains.
struct FirstWithRoom {
  int64_t index = INT64_MAX;
};

// The parameters of bytes that are not donated, and that a matmul's right operand is expanded from.
std::vector<NodeId> quantized_weights(const Graph& graph);

inline bool fits_four_bits(const Bounds& bounds, DType dtype) {
  return (is_signed(dtype) ? Bounds{-8, 7} : Bounds{0, 15}).contains(bounds);
}

}  // namespace quickmatch::cpu
