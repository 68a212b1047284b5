// Plans the software prefetch of weights.
#pragma once

#include "cpu/ir/program.h"
#include "cpu/target/tuning.h"

namespace quickmatch::cpu {

// Sets the Prefetch of a tiled kernel, if it is a matmul that goes through its weights in order.
void plan_prefetch(Kernel& kernel, const Program& program, const Tuning& tuning);

}  // namespace quickmatch::cpu
