// Packing: an operand that is read many times is first copied into the order in which it is read.
#pragma once

#include "cpu/ir/program.h"
#include "cpu/target/target.h"

namespace quickmatch::cpu {

struct PackRequest {
  int32_t access = kNone;
  Loop along = Loop::Vector;  // the loop whose steps the copy makes adjacent
};

// The loads of a vectorized nest that would repay a copy. It may narrow the nest's Row loop to
// suit.
llvm::SmallVector<PackRequest, 2> plan_packs(Nest& nest, const Program& program);

// Points the nest at a packed copy in `array`, whose size it sets, and returns the nest that makes
// the copy. With `tile`, the sizes of the kernel's tiles, the copy holds one tile's part and half
// types are widened on the way; without, it holds the whole operand as it is.
Nest pack(Nest& nest, const PackRequest& request, Program& program, ArrayId array,
          const Target& target, const Dims* tile = nullptr);

}  // namespace quickmatch::cpu
