// An undo log, which keeps a run a transaction although it edits an argument in place.
#pragma once

#include "cpu/ir/program.h"

namespace quickmatch::cpu {

// Lets a small edit of a donated argument, such as a token's entry in a cache, be made in place
// although a later step may fail. A step before the edit saves the elements that it will replace,
// and a step at the end, which runs only after a failure, puts them back.
void add_undo_log(Program& program);

}  // namespace quickmatch::cpu
