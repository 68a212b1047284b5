// Groups consecutive kernels that are independent into waves, with no barrier inside a wave.
//
//   q = x @ wq | k = x @ wk | v = x @ wv | attention     becomes     q, k, v | attention
#pragma once

#include "cpu/ir/program.h"
#include "cpu/target/machine.h"

namespace quickmatch::cpu {

// Also gives the narrow kernels of a wave threads of their own. Arrays that share memory must have
// their `lives_in`, and still their own names in the kernels.
void form_waves(Program& program, const Machine& machine);

}  // namespace quickmatch::cpu
