// A call that can be repeated on PyTorch's CPU kernel, with other tensors and scalars.
#pragma once

#include <span>

#include "bridge/dispatch/arguments.h"

namespace quickmatch::bridge {

using Stack = torch::jit::Stack;

// Runs the CPU kernel on `stack`, which holds the call's arguments with CPU tensors for the
// device's. `key` seeds the generator of a random operator.
void call_cpu_kernel(const Operator& op, Stack& stack, int64_t key);

// It keeps the call's plain arguments, and no reference to any of its tensors.
class CpuCall {
 public:
  struct TensorArgument {
    Place place;
    Geometry geometry;
    bool is_conj;
    bool is_neg;
  };

  explicit CpuCall(const Arguments& arguments);

  const Operator& op() const { return op_; }
  const std::vector<TensorArgument>& tensor_arguments() const { return tensor_arguments_; }
  size_t scalar_count() const { return scalars_.size(); }

  // Takes a CPU tensor for each device tensor, and returns what the kernel leaves on the stack.
  Stack call(const std::vector<at::Tensor>& tensors, std::span<const int64_t> scalars,
             int64_t key) const;

 private:
  const Operator& op_;
  GlobalState state_;
  Stack values_;
  std::vector<TensorArgument> tensor_arguments_;
  c10::SmallVector<ScalarSite, 4> scalars_;
};

}  // namespace quickmatch::bridge
