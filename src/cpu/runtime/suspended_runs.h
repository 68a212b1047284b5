// Runs that a signal stopped after they had begun to overwrite their arguments. Their results are
// out already, so they must be finished before any buffer's bytes are used.
#pragma once

#include <functional>

namespace quickmatch::cpu {

// Each call of `advance` does a short part of the run, and returns whether the run has ended.
void suspend_run(std::function<bool()> advance);

// If `poll` throws, what is left stays suspended.
void finish_suspended_runs(const std::function<void()>& poll = {});
bool has_suspended_runs();

}  // namespace quickmatch::cpu
