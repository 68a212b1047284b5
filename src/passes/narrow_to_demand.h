// Slice propagation: pushes slices up through their producers.
#pragma once

#include "ir/graph.h"

namespace quickmatch {

// Where only a part of a product, a reduction or attention is ever read, such as the last token's
// logits, computes only that part, and only what it needs. Takes and gives a graph with no dead
// nodes.
Graph narrow_to_demand(Graph graph);

}  // namespace quickmatch
