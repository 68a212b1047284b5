// Keeps scaled_dot_product_attention as one fused operation.
#include <ATen/Context.h>
#include <ATen/ExpandUtils.h>
#include <ATen/ops/_scaled_dot_product_flash_attention_for_cpu.h>
#include <ATen/ops/_scaled_dot_product_fused_attention_overrideable.h>
#include <ATen/ops/scalar_tensor.h>
#include <ATen/ops/scaled_dot_product_attention_native.h>
#include <ATen/ops/where.h>

#include "bridge/device/kernel_library.h"
#include "bridge/registration.h"
#include "lazy/mode.h"

namespace quickmatch::bridge {
namespace {

using at::Tensor;

bool fit_together(const Tensor& query, const Tensor& key, const Tensor& value, bool grouped) {
  for (const Tensor* each : {&query, &key, &value}) {
    if (!each->is_xla() || each->dim() != 4 || each->sym_numel() == 0 ||
        each->dtype() != query.dtype() || each->sym_stride(3) != 1) {
      return false;
    }
  }
  const at::ScalarType type = query.scalar_type();
  const bool heads_fit =
      grouped ? query.sym_size(1) % key.sym_size(1) == 0 : query.sym_size(1) == key.sym_size(1);
  return at::isFloatingType(type) && query.element_size() > 1 && heads_fit &&
         key.sym_sizes() == value.sym_sizes() && query.sym_size(0) == key.sym_size(0) &&
         query.sym_size(3) == key.sym_size(3);
}

bool mask_fits(const Tensor& mask, const Tensor& query, const Tensor& key) {
  const at::ScalarType type = mask.scalar_type();
  const c10::SymInt scores[] = {query.sym_size(0), query.sym_size(1), query.sym_size(2),
                                key.sym_size(2)};
  return mask.is_xla() && !mask.requires_grad() && (mask.dim() == 2 || mask.dim() == 4) &&
         (type == at::kBool || type == query.scalar_type() ||
          (type == at::kFloat && query.element_size() == 2)) &&
         at::is_expandable_to(mask.sym_sizes(), c10::SymIntArrayRef(scores));
}

// By default, PyTorch decomposes attention into matmuls and a softmax on this device. Wherever the
// CPU uses a fused kernel, we call a fused operator too, which has its own gradient.
Tensor attention(const Tensor& query, const Tensor& key, const Tensor& value,
                 const std::optional<Tensor>& mask, double dropout, bool causal,
                 std::optional<double> scale, bool grouped) {
  const bool has_mask = mask.has_value() && mask->defined();
  // With dropout there is no CPU kernel to use as the reference.
  const bool has_reference = lazy::mode() == Mode::Reference || lazy::mode() == Mode::Check;
  const bool dropout_fits =
      dropout == 0 || (dropout > 0 && dropout < 1 && !has_reference && !(has_mask && causal));
  if (!at::globalContext().userEnabledFlashSDP() || !dropout_fits ||
      !fit_together(query, key, value, grouped) || (has_mask && !mask_fits(*mask, query, key))) {
    return at::native::scaled_dot_product_attention(query, key, value, mask, dropout, causal, scale,
                                                    grouped);
  }
  std::optional<Tensor> bias = mask;
  if (has_mask && mask->scalar_type() == at::kBool) {
    bias = at::where(*mask, 0.0,
                     at::scalar_tensor(-std::numeric_limits<double>::infinity(), query.options()));
  }
  if (dropout == 0) {
    return std::get<0>(
        at::_scaled_dot_product_flash_attention_for_cpu(query, key, value, 0, causal, bias, scale));
  }
  return std::get<0>(at::_scaled_dot_product_fused_attention_overrideable(
      query, key, value, bias, dropout, causal, false, scale));
}

}  // namespace

void register_attention() {
  for (const c10::DispatchKey key : {c10::DispatchKey::AutogradXLA, c10::DispatchKey::XLA}) {
    kernels_for(key).impl("scaled_dot_product_attention", TORCH_FN(attention));
  }
}

}  // namespace quickmatch::bridge
