// Sparse operators whose results have shapes that are known beforehand. They are recorded as
// gathers and scatters of dense tensors, so they cause no graph break.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

namespace quickmatch::bridge {

// Gives an undefined tensor for arguments that it leaves to PyTorch's kernel.
using SparseRule = at::Tensor (*)(c10::ArrayRef<c10::IValue> arguments);

// Null if the operator has none.
SparseRule sparse_rule_for(const std::string& name);

// The kernels of the operator as which a product with a CSR matrix is recorded.
void register_csr_matmul();

}  // namespace quickmatch::bridge
