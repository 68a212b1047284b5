// Loop fusion: nests that iterate over the same points share one set of loops.
#pragma once

#include "cpu/ir/program.h"

namespace quickmatch::cpu {

// Merges a nest with a producer that it reads point for point (an epilogue, a many-output update)
// or with a sibling that reads what it reads. Then drops the stores that nothing needs any more.
void merge_nests(Program& program);

}  // namespace quickmatch::cpu
