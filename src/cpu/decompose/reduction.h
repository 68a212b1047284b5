// Splits a long reduction in two, for accuracy and so that threads can share it.
#pragma once

#include "ir/builder.h"

namespace quickmatch::cpu {

// Whether a Reduce has too few results to share among threads, or too many terms to add in a row.
bool is_long_reduction(const Graph& graph, const Node& reduce);
// As `reduce`, through partial results. Their number depends on the shape alone.
Value reduce_in_steps(Value x, Combiner combiner, DimsRef dims);

}  // namespace quickmatch::cpu
