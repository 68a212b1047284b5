// Moves the preparation of weights out of the steady state, so that it runs once for each weight.
#pragma once

#include "cpu/ir/program.h"
#include "cpu/target/machine.h"

namespace quickmatch::cpu {

// Where a matmul's panel operand is computed, element by element, from one argument that is not
// overwritten (a cast, a Winograd transform), marks it Prepacked and moves its kernels to the
// front.
void prepack_weights(Program& program, const Machine& machine);

}  // namespace quickmatch::cpu
