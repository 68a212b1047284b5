// The one place that says where generated code would lose to the embedder's library.
#pragma once

#include "cpu/target/target.h"
#include "ir/type.h"

namespace quickmatch::cpu {

// Our products widen half types and use vector registers. That is several times slower than a
// matrix unit, once all three sides of the product are long enough to fill its tiles.
inline bool generates_fastest_product(const Target& target, DType dtype, int64_t rows,
                                      int64_t columns, int64_t depth) {
  constexpr int64_t kLongSide = 32;
  if (!is_half(dtype) || rows < kLongSide || columns < kLongSide || depth < kLongSide) return true;
  return !target.has(dtype == DType::BF16 ? "amx-bf16" : "amx-fp16");
}

}  // namespace quickmatch::cpu
