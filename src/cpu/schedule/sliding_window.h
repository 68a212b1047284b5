// Register reuse for a sliding window, as in a depthwise convolution.
//
// Neighbouring results read the same inputs through different taps. So a strip of 7 results with
// 5 taps loads 11 vectors for its 35 multiply-adds, instead of one for each.
#pragma once

#include "cpu/ir/nest.h"
#include "cpu/target/target.h"

namespace quickmatch::cpu {

// If the nest, whose loops are in order, is such a sum, reshapes its register tile to suit.
void slide_window(Nest& nest, const Target& target);

}  // namespace quickmatch::cpu
