// Placeholder tensors, and the graph behind any tensors. Nothing here runs or compiles anything.
#pragma once

#include "bridge/device/tensors.h"

namespace quickmatch::bridge {

// A device tensor with no value and no memory.
at::Tensor placeholder(const Geometry& geometry);

struct PendingGraph {
  // One whole storage, in memory order.
  struct Parameter {
    int input = -1;    // the first of the given inputs that lies in it
    BufferRef buffer;  // null for a placeholder
  };
  Graph graph;  // straight from the builder. Its outputs are the tensors, in their own shapes.
  std::vector<Parameter> parameters;
  std::vector<int64_t> scalars;
};

// The graph has only what `outputs` depend on. The storages of `inputs` are its first parameters,
// used or not. Each must have started as a placeholder or with a value.
PendingGraph pending_graph(c10::ArrayRef<at::Tensor> outputs,
                           c10::ArrayRef<at::Tensor> inputs = {});

}  // namespace quickmatch::bridge
