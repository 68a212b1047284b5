// Dead code elimination. Removes the nodes that no output and no effect depends on. The rest keep
// their order.
#pragma once

#include "ir/graph.h"

namespace quickmatch {

Graph remove_dead_code(Graph graph);

}  // namespace quickmatch
