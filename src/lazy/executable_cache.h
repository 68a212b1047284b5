// Runs traced calls, and compiles them unless the cache has an executable for them.
#pragma once

#include "lazy/segments.h"

namespace quickmatch::lazy {

// Gives each needed slot that `calls` write its new buffer. A buffer that only its slot holds may
// be donated. If this throws, CallFailed or anything else, every slot is unchanged. The position in
// CallFailed counts the calls with their subtraces expanded.
void execute(Trace& trace, Calls calls, Route route, const RunOptions& options = {});

// The same for all of the calls, again and again for as long as `goes_on`, which is asked after
// each run. Every slot that has a buffer must be needed, and no run may change which slots have
// one.
void execute_while(Trace& trace, FunctionRef<bool()> goes_on);

// The same for a segment, with the buffers of the whole trace's `slots`. It advances `progress`.
void execute_segment(Segment& segment, std::span<Slot> slots, const RunOptions& options,
                     Progress& progress);

// Executes the calls from `progress` on, perhaps in segments. If this throws, the position in
// CallFailed counts from where `progress` has come to.
void execute_all(Trace& trace, const RunOptions& options, Progress& progress);

int64_t cached_executables();

}  // namespace quickmatch::lazy
