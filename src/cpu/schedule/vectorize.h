// Chooses a nest's vector axis and its register tile.
#pragma once

#include "cpu/ir/program.h"
#include "cpu/target/target.h"

namespace quickmatch::cpu {

// Runs the cheapest axis along the lanes, and shapes a register tile around it. Returns an estimate
// of the nest's cycles.
double vectorize(Nest& nest, const Program& program, const Target& target);

}  // namespace quickmatch::cpu
