// Schedules the matmuls of attention with a few queries, whose speed is that of reading the cache.
#pragma once

#include "cpu/ir/program.h"
#include "cpu/target/machine.h"

namespace quickmatch::cpu {

// If the nest is a StreamedMatmul, runs the lanes along its large operand's contiguous axis, fits
// the register tile to its rows, and has that operand prefetched. Returns whether it is one.
bool schedule_streaming(Nest& nest, const Program& program, const Machine& machine);

}  // namespace quickmatch::cpu
