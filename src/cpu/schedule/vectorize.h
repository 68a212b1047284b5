// The inner loops of one nest: its vector axis, its register tile and the order of its axes.
#pragma once

#include "cpu/ir/program.h"
#include "cpu/target/target.h"

namespace quickmatch::cpu {

// Chooses the axis that is cheapest to run along the lanes, given that an operand which is reused
// can be packed first, and a register tile around it. Returns an estimate of the cycles.
double vectorize(Nest& nest, const Program& program, const Target& target);

// For a nest with no reduction: loads in blocks whatever is contiguous across the lanes.
void transpose_loads(Nest& nest);

// Puts the axes in loop order, as Schedule describes it.
void order_loops(Nest& nest);

// How often the nest reads each element of the access. It is worth packing from this on.
int64_t reuse_of(const Nest& nest, const Access& access);
inline constexpr int64_t kReuseToPack = 4;

}  // namespace quickmatch::cpu
