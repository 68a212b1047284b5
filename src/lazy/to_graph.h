// Turns recorded steps into one graph. This is where strided tensors become values.
#pragma once

#include <limits>

#include "lazy/trace.h"

namespace quickmatch::bridge {

// What some steps do with one slot.
struct Usage {
  int64_t begin = std::numeric_limits<int64_t>::max();  // the bytes that they reach
  int64_t end = 0;
  bool written = false;
  bool donated = false;
  bool scattered = false;  // each read is a parameter of its own, so their distances may change

  bool touched() const { return end > 0; }
};

// All but what is donated or scattered.
std::vector<Usage> usage_of(const Trace& trace, Steps steps);

struct TraceGraph {
  // A parameter: the slot's buffer, from where that access starts if there is one. Otherwise from
  // its start if the slot is written, and from Usage::begin if not.
  struct Input {
    int32_t slot;
    int32_t access = -1;
    int64_t shift = 0;  // bytes further on, where the access is a replay's
  };
  Graph graph;
  std::vector<Input> inputs;
  std::vector<int32_t> outputs;  // the slots that are written and needed
};

// Takes no replays, reads no buffer and changes nothing. Each node's origin is its step's position.
TraceGraph to_graph(const Trace& trace, Steps steps, std::span<const Usage> usage, Route route);

}  // namespace quickmatch::bridge
