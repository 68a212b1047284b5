// Reads the arithmetic that expands quantized values, as a formula over a matmul's loops.
//
// Libraries spell it in plain operations: a view into groups, a conversion, a subtraction and a
// multiplication, perhaps after shifts and masks, a concatenation and a small table. The formula
// has the views pushed down to the leaves, and computes in float32 without the roundings in
// between.
#pragma once

#include <optional>
#include <vector>

#include "cpu/ir/nest.h"
#include "ir/builder.h"

namespace quickmatch::cpu {

struct Formula {
  Op op = Op::View;  // a leaf is a View of `source`, and a Gather has it for its table
  DType dtype = DType::F32;
  Value source;
  Window window;  // of a leaf, over the loops
  std::vector<Formula> args;
  AxisSet axes = 0;  // the loops along which it varies

  static Formula leaf(Value source, Window window);
  static Formula apply(Op op, DType dtype, std::vector<Formula> args);
  Formula converted(DType to) const;
  bool operator==(const Formula& other) const;

  // Its value in the graph, with one point along each loop that is not in `span`.
  Value build(AxisSet span) const;
};

// It follows one graph as that grows.
class DequantizationReader {
 public:
  // Whether x is made from bytes, each of which gives a few elements at most, by cheap arithmetic.
  bool is_dequantized(Value x);

  // `index` gives x's elements over the loops. If a loop must be split for the formula to be
  // affine, `split` says so, and the result is of no use.
  Formula read(Value x, const Window& index, std::optional<Split>& split);

 private:
  class Reading;

  int formula_size(const Graph& graph, const Node& node) const;

  std::vector<int> sizes_;  // of each node's formula, or zero if it is not dequantized
};

}  // namespace quickmatch::cpu
