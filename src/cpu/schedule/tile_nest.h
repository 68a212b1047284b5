// The outer loops of a kernel: its grid, sized for the caches and for sharing among threads.
#pragma once

#include "cpu/ir/program.h"
#include "cpu/schedule/packing.h"
#include "cpu/target/machine.h"

namespace quickmatch::cpu {

// Sets the grid and its tiles for a kernel of vectorized nests. `packs` are the copies that the
// first stage will make tile by tile.
void choose_tiles(Kernel& kernel, llvm::ArrayRef<PackRequest> packs, const Machine& machine);

// Sets the Lookahead of a tiled kernel, if it is a product that goes through its weights in order.
void plan_lookahead(Kernel& kernel, const Program& program);

}  // namespace quickmatch::cpu
