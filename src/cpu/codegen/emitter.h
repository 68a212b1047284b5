// Emits LLVM IR for a scheduled nest. It is the only emitter, and knows no operator's name.
#pragma once

#include "cpu/ir/nest.h"
#include "cpu/target/target.h"

namespace llvm {
class Function;
}

namespace quickmatch::cpu {

// Fills `function`, which takes a frame (see frame.h), with explicitly vectorized code that needs
// no optimizer: every value is computed in the outermost loop that can hold it.
void emit_nest(const Nest& nest, const Target& target, llvm::Function& function);

}  // namespace quickmatch::cpu
