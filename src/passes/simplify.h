// Algebraic simplification: local rewrites that keep every result, NaNs, infinities and signed
// zeros included. Afterwards only a splat of a Constant has no elements. What the rewrites bypass
// is left for remove_dead_code.
#pragma once

#include "ir/graph.h"

namespace quickmatch {

Graph simplify(Graph graph);

}  // namespace quickmatch
