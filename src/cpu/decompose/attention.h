// How the CPU backend decomposes attention. Staging then runs the parts tile by tile, so the scores
// only ever exist for a few queries at a time, in cache.
#pragma once

#include "cpu/target/machine.h"
#include "passes/expand_attention.h"

namespace quickmatch::cpu {

AttentionStyle attention_style(const Machine& machine);

}  // namespace quickmatch::cpu
