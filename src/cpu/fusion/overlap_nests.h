// Overlapped tiling: fuses a producer under a sliding window, by computing a halo of lines twice.
#pragma once

#include "cpu/ir/program.h"
#include "cpu/target/machine.h"

namespace quickmatch::cpu {

// Where a cheap nest fills an array too large for the cache, and one reduction slides a window over
// it (a depthwise convolution, a pool), makes them one kernel whose tiles overlap in the producer.
void overlap_nests(Program& program, const Machine& machine);

}  // namespace quickmatch::cpu
