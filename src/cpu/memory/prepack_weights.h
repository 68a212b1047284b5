// Finds the work on weights that need not be done again while they stay the same.
#pragma once

#include "cpu/ir/program.h"
#include "cpu/target/machine.h"

namespace quickmatch::cpu {

// Where a product's panel operand is computed, element by element, from one argument that is not
// overwritten (a cast, a Winograd transform), makes it Frozen and moves its kernels to the front.
void freeze_weights(Program& program, const Machine& machine);

}  // namespace quickmatch::cpu
