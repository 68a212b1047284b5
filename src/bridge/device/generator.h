// Where the keys of random operations come from.
#pragma once

#include <ATen/core/Generator.h>
#include <ATen/core/ivalue.h>

namespace quickmatch::bridge {

// What torch.Generator("xla") holds: a seed, and a count of the keys drawn.
at::Generator new_generator();

// Draws from the generator among a call's arguments. With none it draws from the default CPU
// generator, which is all that torch.manual_seed and fork_rng reach.
int64_t draw_key(c10::ArrayRef<c10::IValue> arguments);

}  // namespace quickmatch::bridge
