// The order of a vectorized nest's loops.
#pragma once

#include "cpu/ir/program.h"
#include "cpu/target/machine.h"

namespace quickmatch::cpu {

// Puts the axes in loop order, as Schedule describes it.
void order_loops(Nest& nest, const Tuning& tuning);

// For a stage of a kernel: demotes outer Row axes to Plain loops until the Row axes that the grid
// does not tile have at most kMaxTileRows points.
void limit_rows(Nest& nest);

// For a tiled matmul. A strip of rows meets every panel of the tile in turn, unless the panels are
// too many to stay in cache, or the rows are so few that they stay there themselves.
void order_strips_and_panels(Nest& nest, const Kernel& kernel, const Target& target);

}  // namespace quickmatch::cpu
