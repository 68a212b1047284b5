// Moves the preparation of weights out of the steady state, so that it runs once for each weight.
#pragma once

#include "cpu/ir/program.h"
#include "cpu/target/machine.h"

namespace quickmatch::cpu {

// Marks as Prepacked what a matmul reads that is computed from its weights alone, and moves the
// kernels that compute it to the front. That is a panel operand made from one argument, element by
// element (a cast, a Winograd transform), and the scales and column sums of quantized weights.
void prepack_weights(Program& program, const Machine& machine);

}  // namespace quickmatch::cpu
