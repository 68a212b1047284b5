// The gradient of a slice is an array of zeros with the slice written in. A loop over n slices thus
// sums n whole arrays, in quadratic time. This pass adds each slice where it belongs:
//
//   add(total, update(zeros, part, w))  ->  update(total, add(view(total, w), part), w)
#pragma once

#include "ir/graph.h"

namespace quickmatch {

Graph accumulate_slices(Graph graph);

}  // namespace quickmatch
