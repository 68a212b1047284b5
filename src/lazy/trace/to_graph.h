// Turns traced calls into one graph. This is where strided, mutable tensors become pure values.
#pragma once

#include <limits>

#include "lazy/trace/trace.h"

namespace quickmatch::lazy {

// How some calls use one slot.
struct Usage {
  int64_t begin = std::numeric_limits<int64_t>::max();  // the range of bytes touched
  int64_t end = 0;
  bool written = false;
  bool donated = false;
  bool has_dynamic_offsets = false;  // each read is a separate parameter, so its offset may vary

  bool touched() const { return end > 0; }
};

// Fills in everything but `donated` and `has_dynamic_offsets`.
std::vector<Usage> usage_of(const Trace& trace, Calls calls);

struct TraceGraph {
  // A parameter is the slot's buffer from some offset on: that of the tensor reference `ref` if
  // there is one, or else zero if the slot is written, or else Usage::begin.
  struct Input {
    int32_t slot;
    int32_t ref = -1;
    int64_t shift = 0;  // added to that offset, for a read inside a subtrace
  };
  Graph graph;
  std::vector<Input> inputs;
  std::vector<int32_t> outputs;  // the slots that are written and needed
  Dims offset_multiples;         // for each moving reference, what its offset must be a multiple of
};

// Whether a tensor of a written slot may be among the `moving` ones below.
bool can_move(const Footprint& footprint, int64_t offset, const Slot& slot);

// Subtraces must be expanded first. Reads no buffer. Each node's origin is its call's position.
// The offsets of the `moving` references, which are in order, follow the trace's scalars in a run.
TraceGraph to_graph(const Trace& trace, Calls calls, std::span<const Usage> usage, Route route,
                    std::span<const int32_t> moving = {});

}  // namespace quickmatch::lazy
