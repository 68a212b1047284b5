#pragma once

#include <ATen/core/Tensor.h>

namespace quickmatch::bridge {

// Whether `tensor` is a floating-point device tensor with no subclass, transform or forward
// gradient.
inline bool is_plain_float(const at::Tensor& tensor) {
  using c10::DispatchKey;
  constexpr c10::DispatchKeySet kPlain({DispatchKey::XLA, DispatchKey::AutogradXLA,
                                        DispatchKey::ADInplaceOrView, DispatchKey::AutocastXLA});
  return tensor.defined() && (tensor.key_set() | kPlain) == kPlain && tensor.is_xla() &&
         tensor.is_floating_point() && !tensor._fw_grad(0).defined();
}

}  // namespace quickmatch::bridge
