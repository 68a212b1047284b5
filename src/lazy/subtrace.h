// A replay is one step that stands for many. It is expanded only when its graph is new, or fails.
#pragma once

#include "lazy/to_graph.h"

namespace quickmatch::bridge {

bool has_replays(Steps steps);

// Puts each replay's own steps in its place. They get new slots and accesses, after the others.
// Returns, for every access, the one that it is a part of: itself, if it was there before.
std::vector<int32_t> expand_replays(Trace& trace);

// A copy of some steps with their replays expanded.
struct Expanded {
  Expanded(const Trace& source, Steps steps, std::span<const Usage> source_usage);

  Trace trace;
  std::vector<int32_t> wholes;  // as expand_replays returns them
  std::vector<Usage> usage;
};

}  // namespace quickmatch::bridge
