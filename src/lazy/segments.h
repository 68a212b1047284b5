// Runs a trace in segments, when only a few of its calls change from one run to the next.
//
// Each token of a generated text has a longer key-value cache, and so a new trace. But only the
// calls of attention have new shapes, and they are alike in every layer:
//
//   norm, q, k, v | cat, cat, attention | o, mlp, norm, q, k, v | cat, cat, attention | ...
//                   new, compiled once    cached                  the same again
//
// A segment is a trace of its own, with its slots numbered afresh, so equal ones share an
// executable.
#pragma once

#include <llvm/ADT/STLFunctionalExtras.h>

#include "lazy/trace.h"

namespace quickmatch::lazy {

// For a trace that has no executable: compares it with the last one that had the same operators
// and data flow, and returns the positions at which to cut its calls, if that is worthwhile.
std::vector<size_t> choose_cuts(const Trace& trace);

// Has the contract of `execute_all`, given that `run` has that of `execute`.
void run_in_segments(Trace& trace, std::span<const size_t> cuts, const RunOptions& options,
                     size_t& done, llvm::function_ref<void(Trace& segment)> run);

}  // namespace quickmatch::lazy
