// Decides how each kernel's loops run.
#pragma once

#include "cpu/ir/program.h"
#include "cpu/target/machine.h"

namespace quickmatch::cpu {

// Vectorizes and tiles every kernel, packs the operands that repay it, and lays out the scratch.
// Weights are prepacked by kernels of their own, which go to the front of the program.
void schedule(Program& program, const Machine& machine);

}  // namespace quickmatch::cpu
