// Lays out the memory that each of a kernel's threads has to itself.
#pragma once

#include "cpu/ir/program.h"

namespace quickmatch::cpu {

// Shrinks each array that passes between the stages to what one tile writes, and gives every
// Scratch array its offset. The arrays from `first_sized` on, packs and partial sums, keep their
// sizes.
void lay_out_scratch(Kernel& kernel, Program& program, ArrayId first_sized);

}  // namespace quickmatch::cpu
