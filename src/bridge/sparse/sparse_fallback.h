#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

namespace quickmatch::bridge {

// Runs an operator that takes or gives sparse tensors on PyTorch's CPU kernel, at once. That is a
// graph break, since the number of a result's elements may depend on the data.
void run_sparse_on_cpu(const c10::OperatorHandle& handle, torch::jit::Stack* stack);

}  // namespace quickmatch::bridge
