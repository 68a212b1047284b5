// Cuts a Python loop of small calls, whose number of turns keeps changing, into equal segments.
//
//   turn turn turn | turn turn turn | turn turn turn | turn loss ...
//   compiled once    the same again   the same again   new, but short
//
// Planning takes ten times as long as running such calls, so a graph for each length, as for each
// episode of a policy gradient, would never be repaid.
#pragma once

#include "lazy/trace/trace.h"

namespace quickmatch::lazy {

// For a trace that has no executable. There are no cuts until its loop has had a few lengths, or if
// it has the same length as last time.
std::vector<size_t> cut_loops(const Trace& trace);

}  // namespace quickmatch::lazy
