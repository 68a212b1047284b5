// Tiles a kernel of several stages.
#pragma once

#include "cpu/ir/program.h"
#include "cpu/target/machine.h"

namespace quickmatch::cpu {

// Staging has chosen the grid. This makes its tiles as large as keeps the stages' results in cache.
void tile_stages(Kernel& kernel, const Machine& machine);

}  // namespace quickmatch::cpu
