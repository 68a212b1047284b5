// Weighs the time that LLVM would take over a program against the time that its code would save.
#pragma once

#include "cpu/ir/program.h"

namespace quickmatch::cpu {

// Throws SlowToCompile for a program with so much distinct code that a user would wait, unless a
// few runs repay that. `nodes` counts those of its graph. The answer depends on the program alone,
// and not on clocks or caches, so that a script computes the same bits each time that it is run.
void decline_if_slow_to_compile(const Program& program, NodeId nodes);

}  // namespace quickmatch::cpu
