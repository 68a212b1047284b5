// Lets a sum be taken in ranges, one tile after another.
#pragma once

#include "cpu/ir/program.h"

namespace quickmatch::cpu {

// For a nest whose reduced axes the kernel tiles. Each sum adds what the earlier ranges left in
// scratch, and leaves its total there for the next. Only the last range runs the nest's own stores.
void carry_partial_sums(Nest& nest, Kernel& kernel, Program& program);

}  // namespace quickmatch::cpu
