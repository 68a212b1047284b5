// Layouts follow the data: a stored value takes the order of axes of what it is computed from. So
// a convolution's channels-last result stays channels-last through everything that follows it.
#pragma once

#include <vector>

#include "cpu/fusion/expression.h"

namespace quickmatch::cpu {

// Dense strides for the nest's result, over its axes; zero on the reduced ones.
Dims result_strides(const Nest& nest);

// A dense layout for a Concat, Update, Scatter or Scan, like that of its first stored operand.
Window assembly_layout(const Graph& graph, const std::vector<Placement>& placements, NodeId id);

}  // namespace quickmatch::cpu
