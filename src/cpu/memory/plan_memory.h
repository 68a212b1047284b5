// Gives every array its memory, once, before the program first runs.
#pragma once

#include "cpu/ir/program.h"

namespace quickmatch::cpu {

// An array takes over the memory of one that dies as it is made, where that is safe. This sets its
// `lives_in`, and drops the copies that then do nothing.
void update_in_place(Program& program);
// Makes each use name the array that owns the memory, and gives the temporaries offsets in an
// arena.
void plan_memory(Program& program);

}  // namespace quickmatch::cpu
