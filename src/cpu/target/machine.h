// What the compiler's cost decisions know about where the program will run.
#pragma once

#include "cpu/target/target.h"

namespace quickmatch::cpu {

struct Machine {
  Target target;
  int threads = 1;
  int64_t frozen_bytes = 0;  // how much one program may spend on packed weights
};

// A product with no more rows than this is limited by how fast its other operand arrives.
inline constexpr int64_t kFewRows = 256;

// Work under this many cycles is over before a second thread could have helped.
inline constexpr double kParallelCycles = 12000;

}  // namespace quickmatch::cpu
