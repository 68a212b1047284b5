// Spots small calls whose shapes are new every time, as in `x[:step].mean()` or a small network
// whose batches all differ in size. Analysing and planning such a call would take longer than
// PyTorch's kernel does, and would never be repaid.
#pragma once

#include "bridge/dispatch/arguments.h"

namespace quickmatch::bridge {

// For a call with a new signature: whether it is one of those, and its arguments have their values.
// To that end it runs the pending calls, if that is quick. It also remembers the call's shapes.
bool prepare_to_run_at_once(const Arguments& arguments);

}  // namespace quickmatch::bridge
