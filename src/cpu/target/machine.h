// Where a program will run: the processor, and how much of it the program may use.
#pragma once

#include "cpu/target/target.h"

namespace quickmatch::cpu {

struct Machine {
  Target target;
  int threads = 1;
  int64_t prepack_bytes = 0;  // how much memory one program may spend on prepacked weights

  const Tuning& tuning() const { return target.tuning; }
};

}  // namespace quickmatch::cpu
