// Constant folding: arithmetic at compile time, for the operations whose results are exact or
// correctly rounded, and therefore the same as any backend would give.
#pragma once

#include "ir/builder.h"

namespace quickmatch {

// The Constant that a pointwise node computes from Constants, or nothing.
Value fold_constants(Graph& graph, const Node& node);

}  // namespace quickmatch
