// Chooses which output takes over the memory of each donated parameter.
#pragma once

#include <vector>

#include "ir/graph.h"

namespace quickmatch::pjrt {

// For each parameter, the index of an output with its element type and count, or -1. An output is
// matched with the nearest parameter that it updates, so that XLA can update it in place.
std::vector<int64_t> match_donations(const Graph& graph);

}  // namespace quickmatch::pjrt
