// The target-independent passes, in order.
#pragma once

#include <string_view>

#include "ir/graph.h"

namespace quickmatch {

// Returns a graph that computes the same outputs with the same effects, and has no dead nodes.
Graph optimize(Graph graph);

// Runs `pass` on `graph`. With verification on, a malformed result is an InternalError that names
// the pass.
void run_pass(std::string_view name, const std::function<Graph(Graph)>& pass, Graph& graph);

// Verification is on in Debug builds, and the tests turn it on in any build.
void set_pass_verification(bool on);

}  // namespace quickmatch
