// A loop is one call that runs a trace over and over. The body updates the loop's tensors in place,
// and the first of them, a bool, says whether to run it again:
//
//   while (go) { total += rows[i]; i += 1; go = i < 2000; }
//
// The call's fallback compiles the body once and repeats it. A plugin takes it as XLA's own loop.
#pragma once

#include "lazy/trace/trace.h"

namespace quickmatch::lazy {

// Whether none of its calls is random or may have effects. It has no subtraces.
bool is_repeatable(const Trace& body);

// `body` is repeatable, and its first slots are the bytes of `tensors`. Record the loop with the
// scalars of `body`. Equal bodies give the same spec, so the graph around them is compiled once.
std::shared_ptr<const CallSpec> loop_spec(const Trace& body, std::vector<Footprint> tensors);

}  // namespace quickmatch::lazy
