// The Assign primitive (linear sum assignment) as XLA while loops, so that it stays on the device.
#pragma once

#include "ir/graph.h"
#include "pjrt/text/function.h"

namespace quickmatch::pjrt {

// Adds a graph to a function, as `translate` does. The loops' bodies are written in our own IR.
using Translate = Terms (*)(const Graph& graph, Function& function, const Terms& arguments);

Term solve_assignment(Term costs, Translate translate);

}  // namespace quickmatch::pjrt
