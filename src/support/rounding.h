// Rounding of sizes, which are never negative.
#pragma once

#include <cstdint>

namespace quickmatch {

constexpr int64_t divide_up(int64_t size, int64_t unit) { return (size + unit - 1) / unit; }
constexpr int64_t round_up(int64_t size, int64_t unit) { return divide_up(size, unit) * unit; }

}  // namespace quickmatch
