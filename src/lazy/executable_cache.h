// Runs recorded steps, through a cache of executables.
#pragma once

#include "lazy/trace.h"

namespace quickmatch::bridge {

// Gives each slot that `steps` write its new buffer, if it is needed. A buffer that only its slot
// holds may be consumed. If this throws, as StepFailed or otherwise, every slot is as it was.
// StepFailed counts the steps with their replays expanded.
void execute(Trace& trace, Steps steps, Route route, const RunOptions& options = {});

int64_t cached_executables();

}  // namespace quickmatch::bridge
