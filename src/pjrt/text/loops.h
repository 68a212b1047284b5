// Takes loops from the host, so that they become XLA's own.
#pragma once

#include "ir/graph.h"

namespace quickmatch::pjrt {

// Afterwards, each Call that has a loop body is closed: it has no effects, its body has no scalars
// or checks, and its operands, parameters, outputs and results all have the same types. Scalars are
// passed as operands. A failed check ends the loop, and fails a Check that follows it.
Graph close_loops(const Graph& graph);

// The body of `node`, or null if that is not a loop.
const Graph* loop_body(const Graph& graph, const Node& node);

}  // namespace quickmatch::pjrt
