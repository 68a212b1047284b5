// Runs a planned program: a flat list of steps over memory that was laid out beforehand.
#pragma once

#include "cpu/ir/program.h"
#include "cpu/jit/jit.h"
#include "cpu/runtime/buffer.h"

namespace quickmatch::cpu {

// Finds or generates the code of every nest, and keeps only what running needs.
std::shared_ptr<const Executable> make_executable(const Program& program, Jit& jit,
                                                  const Target& target, PoolRef pool);

}  // namespace quickmatch::cpu
