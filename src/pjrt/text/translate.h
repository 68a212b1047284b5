// Translates our primitives into XLA's operations.
#pragma once

#include "ir/graph.h"
#include "pjrt/text/function.h"

namespace quickmatch::pjrt {

// Adds `graph` to `function`, with `arguments` for its parameters, and returns its outputs. The
// graph must have been through `decompose`, and must have no scalars or checks.
Terms translate(const Graph& graph, Function& function, const Terms& arguments);

}  // namespace quickmatch::pjrt
