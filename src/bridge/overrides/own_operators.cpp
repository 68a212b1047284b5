// Kernels for the operators that quickmatch/ops.py defines.
#include <ATen/ops/arange.h>
#include <ATen/ops/empty.h>
#include <torch/csrc/autograd/autograd_not_implemented_fallback.h>

#include <algorithm>

#include "bridge/device/kernel_library.h"
#include "bridge/registration.h"
#include "cpu/decompose/assignment.h"

namespace quickmatch::bridge {
namespace {

std::tuple<at::Tensor, at::Tensor> linear_sum_assignment(const at::Tensor& cost, bool maximize) {
  TORCH_CHECK_VALUE(cost.dim() >= 2, "linear_sum_assignment: expected a matrix or a batch of them",
                    ", but the cost has the shape ", cost.sizes());
  TORCH_CHECK_TYPE(!cost.is_complex(), "linear_sum_assignment: complex costs have no order");
  const bool is_tall = cost.size(-2) > cost.size(-1);
  at::Tensor wide = (is_tall ? cost.mT() : cost).to(at::kDouble).contiguous();
  if (maximize) wide = wide.neg();
  const int64_t rows = wide.size(-2);
  const int64_t columns = wide.size(-1);
  const at::Tensor picked = at::empty(wide.sizes().slice(0, wide.dim() - 1), at::kLong);
  for (int64_t first = 0; first < picked.numel(); first += rows) {
    const double* const matrix = wide.const_data_ptr<double>() + first * columns;
    if (cpu::solve_assignment(matrix, rows, columns, picked.data_ptr<int64_t>() + first)) continue;
    const bool is_valid = std::all_of(matrix, matrix + rows * columns, [](double each) {
      return each > -std::numeric_limits<double>::infinity();
    });
    TORCH_CHECK_VALUE(false, "linear_sum_assignment: ",
                      cost.dim() == 2 ? "the cost matrix" : c10::str("cost matrix ", first / rows),
                      is_valid   ? " is infeasible: every assignment has an infinite cost"
                      : maximize ? " has an invalid entry: a NaN or +inf"
                                 : " has an invalid entry: a NaN or -inf");
  }
  if (is_tall) return picked.sort(-1);
  return {at::arange(rows).expand_as(picked).contiguous(), picked};
}

}  // namespace

void register_own_operators() {
  kernels_for(c10::DispatchKey::CPU, "quickmatch")
      .impl("linear_sum_assignment", TORCH_FN(linear_sum_assignment));
  // PyTorch's default would only warn, and leave the gradient out.
  kernels_for(c10::DispatchKey::Autograd, "quickmatch")
      .impl("paged_attention", torch::autograd::autogradNotImplementedFallback());
}

}  // namespace quickmatch::bridge
