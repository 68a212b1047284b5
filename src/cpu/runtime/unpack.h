// Rebuilds the plain bytes of weights from the packed copy that has replaced them.
#pragma once

#include "cpu/ir/nest.h"

namespace quickmatch::cpu {

// Whether a nest that copies its one operand reaches each of that array's bytes exactly once.
bool is_reversible(const Nest& copy, int64_t source_bytes);

// Runs such a copy backwards.
void unpack(const Nest& copy, const void* packed, void* source);

}  // namespace quickmatch::cpu
