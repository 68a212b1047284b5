// Gives every array its memory, once, before the program first runs.
#pragma once

#include "cpu/ir/program.h"

namespace quickmatch::cpu {

// An array takes over the memory of one that dies as it is made, where that is safe; copies that
// then do nothing are dropped. The remaining temporaries get offsets in one arena.
void plan_memory(Program& program);

}  // namespace quickmatch::cpu
