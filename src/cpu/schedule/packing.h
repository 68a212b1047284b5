// Packing: an operand that is read many times is first copied into the order in which it is read.
#pragma once

#include "cpu/ir/program.h"
#include "cpu/target/target.h"

namespace quickmatch::cpu {

struct PackRequest {
  int32_t access = kNone;
  Loop along = Loop::Vector;  // the loop whose steps the copy makes adjacent
};

using PackRequests = llvm::SmallVector<PackRequest, 2>;

// The loads of a vectorized nest that would repay a copy. It may narrow the nest's Row loop to
// suit.
PackRequests plan_packs(Nest& nest, const Program& program, const Tuning& tuning);

// Points the nest at a packed copy in `array`, whose size it sets, and returns the nest that makes
// the copy. With `tiles`, the copy holds the part that one tile of that kernel reads, and half
// types are widened on the way. Without, it holds the whole operand in its own type.
Nest pack(Nest& nest, const PackRequest& request, Program& program, ArrayId array,
          const Target& target, const Kernel* tiles = nullptr);

}  // namespace quickmatch::cpu
