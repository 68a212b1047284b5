// A sparse tensor on the device is PyTorch's own, made of dense device tensors. So its indices and
// values can be pending like any others.
#pragma once

#include <ATen/core/Tensor.h>

namespace quickmatch::bridge {

struct SparseParts {
  at::Layout layout = at::kSparse;
  std::vector<int64_t> sizes;
  c10::SmallVector<at::Tensor, 3> tensors;  // one of indices, or two if compressed; then the values
  bool is_coalesced = false;

  static SparseParts of(const at::Tensor& sparse);

  const at::Tensor& values() const { return tensors.back(); }
  // These use the tensors themselves, on whichever device they are, and check no index.
  at::Tensor assemble() const;
  void assign_to(const at::Tensor& sparse) const;
};

}  // namespace quickmatch::bridge
