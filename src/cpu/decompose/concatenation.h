// Turns a concatenation of two cheap halves into a select, which its pointwise readers can inline.
//
//   concat(-x[:, 32:], x[:, :32])   becomes   where(half == 0, -x[:, None, 32:], x[:, None, :32])
//
// A rotary embedding is then one nest instead of three, with no array between them.
#pragma once

#include <vector>

#include "ir/builder.h"

namespace quickmatch::cpu {

// For each node, whether it is such a concatenation.
std::vector<bool> find_selectable_halves(const Graph& graph);

Value select_between_halves(Value first, Value second);

}  // namespace quickmatch::cpu
