// Decides how each kernel's loops run.
#pragma once

#include "cpu/ir/program.h"
#include "cpu/target/machine.h"

namespace quickmatch::cpu {

// Vectorizes and tiles every kernel, packs the operands that repay it, and lays out the scratch.
// Weights are packed by kernels of their own at the front, whose results are frozen.
void schedule(Program& program, const Machine& machine);

}  // namespace quickmatch::cpu
