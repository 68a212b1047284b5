// Finds the shapes, strides and types of a call's results by running PyTorch's own kernel.
#pragma once

#include "bridge/dispatch/cpu_call.h"
#include "bridge/dispatch/signature.h"

namespace quickmatch::bridge {

struct ResultMetadata {
  std::vector<Geometry> results;  // the new tensors
  std::vector<Return> returns;
  Resizes resizes;
};

// Describes `returned`, which a run of `op` left on its stack.
ResultMetadata metadata_of(const Operator& op, const Stack& returned);
// Those of the call's tensors whose stand-ins a run of its kernel has resized.
Resizes resizes_of(const Arguments& arguments, std::span<const at::Tensor> stand_ins);

// Needs none of the call's data: it runs a custom operator's Meta kernel, or an ATen operator's CPU
// kernel on dummy data. Returns nothing where that is unsafe, or fails.
std::optional<ResultMetadata> dry_run(const Arguments& arguments);

// Throws if the device has no tensors of this kind, as with quantized ones.
void require_strided(const Operator& op, const at::Tensor& result);

}  // namespace quickmatch::bridge
