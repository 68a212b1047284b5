// Recognizes the nests that are matmuls, or close enough to be scheduled like them.
#pragma once

#include <optional>

#include "cpu/ir/nest.h"

namespace quickmatch::cpu {

// The two operands of a reduction that is like a matmul along `column`, a mapped axis: one
// varies along it and is reused along other axes, and the other is the same for every column.
struct Matmul {
  int32_t panel = kNone;  // accesses; `broadcast` may be missing, as in a depthwise convolution
  int32_t broadcast = kNone;
  AxisSet rows = 0;          // the axes that reuse `panel`
  bool is_gathered = false;  // one of the two is loaded indirectly
};
Matmul match_matmul(const Nest& nest, int column);

// A sum of DotTerms: the sum of a * b, or of a * b * scale. Its operands may be any expressions.
struct DotSum {
  ExprId sum = kNone;
  ExprId term = kNone;
  ExprId a = kNone;  // the same for every column
  ExprId b = kNone;  // the same for every row
  ExprId scale = kNone;
};
// Nothing unless that sum is the nest's only reduction.
std::optional<DotSum> match_dot_sum(const Nest& nest);

// A batch of matmuls that have few rows, as in attention while decoding. Its larger operand is read
// once, in place, and each load of that serves all the rows.
struct StreamedMatmul {
  int32_t operand = kNone;  // an access
  AxisSet rows = 0;
};
std::optional<StreamedMatmul> match_streamed_matmul(const Nest& nest, int64_t max_rows = INT64_MAX);

// The access of the load with the most elements among those that `root` is computed from, or kNone.
int32_t largest_load(const Nest& nest, ExprId root);

}  // namespace quickmatch::cpu
