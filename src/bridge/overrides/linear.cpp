// PyTorch's `linear` is a product between as many as three views, each with an autograd node of its
// own. Those cost more than recording the product does, so here a layer is one node.
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/ops/linear_native.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/csrc/autograd/functions/utils.h>

#include "bridge/device/kernel_library.h"
#include "bridge/overrides/plain_tensor.h"
#include "bridge/registration.h"

namespace quickmatch::bridge {
namespace {

using at::Tensor;
using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

Tensor without_autograd(const Tensor& x, const Tensor& weight, const std::optional<Tensor>& bias) {
  const at::AutoDispatchBelowADInplaceOrView unseen;
  return at::native::linear(x, weight, bias);
}

Tensor as_rows(const Tensor& x) {
  if (x.dim() == 2) return x;
  const c10::SymIntArrayRef sizes = x.sym_sizes();
  return x.reshape_symint({c10::multiply_integers(sizes.slice(0, sizes.size() - 1)), sizes.back()});
}

Tensor laid_out_like(const Tensor& rows, const Tensor& whole) {
  if (whole.dim() == 2) return rows;
  c10::SymDimVector sizes(whole.sym_sizes());
  sizes.back() = rows.sym_size(1);
  return rows.view_symint(sizes);
}

struct Linear : torch::autograd::Function<Linear> {
  static constexpr bool is_traceable = true;  // NOLINT(readability-identifier-naming)

  static Tensor forward(AutogradContext* context, const Tensor& x, const Tensor& weight,
                        const std::optional<Tensor>& bias) {
    context->set_materialize_grads(false);
    context->save_for_backward(
        {weight.requires_grad() ? x : Tensor(), x.requires_grad() ? weight : Tensor()});
    context->saved_data["has_bias"] = bias.has_value();
    return without_autograd(x, weight, bias);
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    const variable_list saved = context->get_saved_variables();
    variable_list results(3);
    if (!grads[0].defined()) return results;
    const Tensor rows = as_rows(grads[0]);
    if (context->saved_data["has_bias"].toBool() && context->needs_input_grad(2))
      results[2] = rows.sum(0);
    if (context->needs_input_grad(1)) results[1] = rows.t().mm(as_rows(saved[0]));
    if (context->needs_input_grad(0)) results[0] = laid_out_like(rows.mm(saved[1]), grads[0]);
    return results;
  }
};

Tensor linear(const Tensor& x, const Tensor& weight, const std::optional<Tensor>& given_bias) {
  const bool has_bias = given_bias.has_value() && given_bias->defined();
  if (!is_plain_float(x) || !is_plain_float(weight) || x.dim() < 2 || weight.dim() != 2 ||
      (has_bias &&
       !(is_plain_float(*given_bias) && given_bias->sizes() == weight.sizes().slice(0, 1)))) {
    return at::native::linear(x, weight, given_bias);
  }
  if (!torch::autograd::compute_requires_grad(x, weight, given_bias))
    return without_autograd(x, weight, given_bias);
  return Linear::apply(x, weight, has_bias ? given_bias : std::nullopt);
}

}  // namespace

void register_linear_autograd() {
  kernels_for(c10::DispatchKey::AutogradXLA).impl("linear", TORCH_FN(linear));
}

}  // namespace quickmatch::bridge
