// Reads generated code, for any target, without running it.
#pragma once

#include <string>

#include "cpu/ir/nest.h"
#include "cpu/target/target.h"

namespace quickmatch::testing {

// The assembly of the first innermost loop that has the most instructions starting with `mnemonic`,
// with one instruction to a line after its label. Empty if no loop has any.
std::string inner_loop(const cpu::Nest& nest, const cpu::Target& target,
                       const std::string& mnemonic);

}  // namespace quickmatch::testing
