// Lets graphs work on CPU tensors where they lie, and hands results back the same way.
#pragma once

#include "bridge/device/tensors.h"

namespace quickmatch::bridge {

// A device tensor whose value is the memory of a CPU tensor, which the device never writes. Nobody
// else may either, until the graphs that use it have run. With `keep_offset`, the whole storage is
// lent, and not the tensor's part alone.
at::Tensor borrow(const at::Tensor& tensor, bool keep_offset);

// Runs what `results` wait for and returns them as CPU tensors, which take over their memory: the
// device tensors must not be used again. A view of `borrowed[i]` becomes one of `lenders[i]`.
std::vector<at::Tensor> hand_over(const std::vector<at::Tensor>& results,
                                  const std::vector<at::Tensor>& borrowed,
                                  const std::vector<at::Tensor>& lenders);

}  // namespace quickmatch::bridge
