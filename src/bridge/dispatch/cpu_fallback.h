// Calls PyTorch's CPU kernels on the device's memory: from inside a graph, or at once.
#pragma once

#include "bridge/dispatch/signature.h"

namespace quickmatch::bridge {

using Stack = torch::jit::Stack;

// The metadata that one run of a call produced.
struct Observation {
  std::vector<Geometry> results;  // the new tensors
  std::vector<Return> returns;
  std::vector<std::pair<int, Geometry>> resizes;
};

// Describes `returned`, which a run of `op` left on its stack.
Observation observe(const Operator& op, const Stack& returned);

// The function for Recipe::library. `signature` lacks nothing else.
HostCall::Function library_function(const Arguments& arguments, const Signature& signature);

// Learns a call's metadata without its data: from a custom operator's Meta kernel, or by running
// the CPU kernel on made-up data. Gives nothing where that is not safe, or fails.
std::optional<Observation> rehearse(const Arguments& arguments);

// Runs what the call's tensors wait for and then its CPU kernel, with their real aliasing. So this
// raises whatever eager raises. Returns the results on the device, as record_call does.
Stack run_now(const Arguments& arguments, Observation& observation);

}  // namespace quickmatch::bridge
