// Runs traced calls, and compiles them unless the cache has an executable for them.
#pragma once

#include "lazy/trace.h"

namespace quickmatch::lazy {

// Gives each needed slot that `calls` write its new buffer. A buffer that only its slot holds may
// be donated. If this throws, CallFailed or anything else, every slot is unchanged. The position in
// CallFailed counts the calls with their subtraces expanded.
void execute(Trace& trace, Calls calls, Route route, const RunOptions& options = {});

// Executes all the calls, perhaps in segments. If this throws, the first `done` calls have taken
// effect, and the position in CallFailed counts from there.
void execute_all(Trace& trace, const RunOptions& options, size_t& done);

int64_t cached_executables();

}  // namespace quickmatch::lazy
