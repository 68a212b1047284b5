// Spots small calls whose shapes are new every time, as in `x[:step].mean()`. Analysing and
// planning such a call would take longer than PyTorch's kernel does, and would never be repaid.
#pragma once

#include "bridge/dispatch/arguments.h"

namespace quickmatch::bridge {

// For a call with a new signature: whether it is one of those, and can run at once without flushing
// anything. It also remembers the call's shapes.
bool is_better_run_at_once(const Arguments& arguments);

}  // namespace quickmatch::bridge
