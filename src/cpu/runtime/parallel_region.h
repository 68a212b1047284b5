// Runs a sequence of kernels with one fork and one join.
//
// The pool does not promise that its threads run at once, so nothing waits for a thread to arrive.
// A wave ends when its last task does, whoever has run that, and the first thread can do it all.
#pragma once

#include "cpu/runtime/launch.h"

namespace quickmatch::cpu {

inline constexpr size_t kMaxPartsPerRegion = 4096;

void run_in_order(std::span<const Launch::Part> parts, const RunState& run);
void run_whole(const Launch& launch, const RunState& run);

// Runs every thread's share on this one, and notes each task's time in `seconds`.
void time_tasks(const Launch::Part& part, const RunState& run, std::vector<double>& seconds);

}  // namespace quickmatch::cpu
