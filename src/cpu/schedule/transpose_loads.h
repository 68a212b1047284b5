// Turns strided vector loads into contiguous loads and an in-register transpose.
#pragma once

#include "cpu/ir/nest.h"
#include "cpu/target/tuning.h"

namespace quickmatch::cpu {

// For a vectorized nest with no reduction. Where a load is contiguous along another axis than the
// vector axis, that axis becomes the Row loop, and the load is made in square blocks.
void transpose_loads(Nest& nest, const Tuning& tuning);

}  // namespace quickmatch::cpu
