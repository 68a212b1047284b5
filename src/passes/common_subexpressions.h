// Common subexpression elimination. Points the users of each node at the first node that computes
// the same thing. Effects are never merged. The duplicates are left behind, for remove_dead_code.
#pragma once

#include "ir/graph.h"

namespace quickmatch {

Graph merge_common_subexpressions(Graph graph);

}  // namespace quickmatch
