// Tile-level fusion: nests that share outer axes run tile by tile, as stages of one kernel.
#pragma once

#include "cpu/ir/program.h"
#include "cpu/target/machine.h"

namespace quickmatch::cpu {

// Moves a nest into its producer's kernel where each tile of it needs only that tile of the
// producer. An array that then lives within one kernel becomes scratch. This is what keeps the rows
// of a softmax in cache, and the scores of attention out of memory.
void stage_nests(Program& program, const Machine& machine);

}  // namespace quickmatch::cpu
