// On this dispatch key, autograd rebuilds a view by replaying its operators on the base. That gives
// wrong gradients once either one's metadata has changed in place: `v = b[0]; b.t_()`. Our tensors
// have real strides, so after each view operator we put back what autograd would keep on the CPU.
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/_conj_ops.h>
#include <ATen/ops/_neg_view_ops.h>
#include <ATen/ops/_reshape_alias_ops.h>
#include <ATen/ops/alias_ops.h>
#include <ATen/ops/as_strided_ops.h>
#include <ATen/ops/diagonal_ops.h>
#include <ATen/ops/expand_ops.h>
#include <ATen/ops/permute_ops.h>
#include <ATen/ops/select_ops.h>
#include <ATen/ops/slice_ops.h>
#include <ATen/ops/split_ops.h>
#include <ATen/ops/split_with_sizes_ops.h>
#include <ATen/ops/squeeze_ops.h>
#include <ATen/ops/t_ops.h>
#include <ATen/ops/transpose_ops.h>
#include <ATen/ops/unbind_ops.h>
#include <ATen/ops/unfold_ops.h>
#include <ATen/ops/unsqueeze_ops.h>
#include <ATen/ops/view_as_complex_ops.h>
#include <ATen/ops/view_as_real_ops.h>
#include <ATen/ops/view_ops.h>
#include <torch/csrc/autograd/VariableTypeUtils.h>
#include <torch/csrc/autograd/variable.h>

#include "bridge/device/kernel_library.h"
#include "bridge/registration.h"
#include "bridge/torch_releases.h"

namespace quickmatch::bridge {
namespace {

using at::Tensor;
using torch::autograd::CreationMeta;
using torch::autograd::ViewFunc;
using torch::autograd::ViewInfo;
using ViewStep = std::function<Tensor(const Tensor&)>;
using Reinterpret = Tensor (*)(const Tensor&);

class Replay final : public ViewFunc {
 public:
  explicit Replay(ViewStep replay) : replay_(std::move(replay)) {}

  Tensor operator()(const Tensor& base) const override { return replay_(base); }

  std::unique_ptr<ViewFunc> clone_and_set(
      std::optional<std::vector<c10::SymInt>> /*sizes*/,
      std::optional<std::vector<Tensor>> /*tensors*/) const override {
    return std::make_unique<Replay>(replay_);
  }

 private:
  ViewStep replay_;
};

ViewStep strided_as(const Tensor& tensor) {
  return [sizes = tensor.sizes().vec(), strides = tensor.strides().vec(),
          offset = tensor.storage_offset()](const Tensor& base) {
    return base.as_strided(sizes, strides, offset);
  };
}

// Strides alone describe a view, unless some operator on the way from its base changed the type or
// the meaning of the elements. `parent` is what autograd keeps for `self`, if that is a view too.
void restore(const ViewInfo& kept, const ViewInfo* parent, const Tensor& self, const Tensor& view,
             Reinterpret reinterpret) {
  auto& function = const_cast<ViewInfo&>(kept).view_fn_;  // NOLINT: nobody else has `view` yet
  const bool parent_replays = parent != nullptr && parent->has_view_fn();
  if (reinterpret == nullptr && !parent_replays) return function.reset();
  if (parent == nullptr) return;
  ViewStep first = strided_as(self);
  if (parent_replays) {
    first = [replay = std::shared_ptr(parent->view_fn().clone_and_set())](const Tensor& base) {
      return (*replay)(base);
    };
  }
  const ViewStep second = reinterpret != nullptr ? reinterpret : strided_as(view);
  function = std::make_unique<Replay>([=](const Tensor& base) { return second(first(base)); });
}

void restore(const Tensor& self, const Tensor& view, Reinterpret reinterpret) {
  using torch::autograd::impl::get_view_autograd_meta;
  const auto* const meta = get_view_autograd_meta(view);
  if (meta == nullptr || view.is_same(self) || self.unsafeGetTensorImpl()->is_python_dispatch() ||
      self.key_set().has(c10::DispatchKey::Functionalize) ||
      c10::AutogradState::get_tls_state().get_view_replay_enabled()) {
    return;
  }
  const auto* const parent = get_view_autograd_meta(self);
  if (meta->has_bw_view()) {
    const bool chained = parent != nullptr && parent->has_bw_view();
    restore(meta->get_backward_view(), chained ? &parent->get_backward_view() : nullptr, self, view,
            reinterpret);
  }
  if (meta->has_fw_view() && !meta->shared_view_info()) {
    const bool chained = parent != nullptr && parent->has_fw_view();
    restore(meta->get_forward_view(), chained ? &parent->get_forward_view() : nullptr, self, view,
            reinterpret);
  }
}

void restore(const Tensor& self, const std::vector<Tensor>& views, Reinterpret reinterpret) {
  for (const Tensor& view : views) restore(self, view, reinterpret);
}

// Whether autograd would only note the view's base.
bool needs_no_derivative(c10::DispatchKeySet keys, const Tensor& self) {
  using c10::DispatchKey;
  constexpr c10::DispatchKeySet kPlain(
      {DispatchKey::XLA, DispatchKey::AutogradXLA, DispatchKey::ADInplaceOrView});
  const auto* const meta = torch::autograd::impl::get_autograd_meta(self);
  return keys == kPlain && !self.is_inference() && !c10::InferenceMode::is_enabled() &&
         !c10::AutogradState::get_tls_state().get_view_replay_enabled() &&
         (meta == nullptr || (!self.requires_grad() && !self._fw_grad(0).defined()));
}

template <typename Op, Reinterpret kReinterpret, typename Schema = typename Op::schema>
struct ViewKernel;

template <typename Op, Reinterpret kReinterpret, typename Result, typename... Rest>
struct ViewKernel<Op, kReinterpret, Result(const Tensor&, Rest...)> {
  static Result run(c10::DispatchKeySet keys, const Tensor& self, Rest... rest) {
    // Autograd's kernels would build a function to replay the view, only for us to drop it.
    if constexpr (kReinterpret == nullptr && std::is_same_v<Result, Tensor>) {
      if (needs_no_derivative(keys, self)) {
        const at::AutoDispatchBelowADInplaceOrView below;
        Tensor view = torch::autograd::as_view(
            self,
            Op::redispatch(keys & c10::after_ADInplaceOrView_keyset, self, std::move(rest)...),
            true, true, nullptr, nullptr,
            c10::GradMode::is_enabled() ? CreationMeta::DEFAULT : CreationMeta::NO_GRAD_MODE);
        restore(self, view, nullptr);
        return view;
      }
    }
    static const c10::OperatorHandle op =
        c10::Dispatcher::singleton().findSchemaOrThrow(Op::name, Op::overload_name);
    // The CPU's autograd kernel is the one that we have displaced.
    const c10::KernelFunction& autograd = kernel_for(op, c10::DispatchKey::AutogradCPU);
    Result result =
        autograd.call<Result, const Tensor&, Rest...>(op, keys, self, std::move(rest)...);
    restore(self, result, kReinterpret);
    return result;
  }
};

template <typename Op, Reinterpret kReinterpret = nullptr>
void wrap(torch::Library& library) {
  const std::string name = c10::toString(c10::OperatorName(Op::name, Op::overload_name));
  using Kernel = ViewKernel<Op, kReinterpret>;
  library.impl(name.c_str(), TORCH_FN(Kernel::run));
}

template <typename... Ops>
void wrap_strided(torch::Library& library) {
  (wrap<Ops>(library), ...);
}

template <typename... Ops>
void wrap_reinterpreting(torch::Library& library) {
  (wrap<Ops, Ops::call>(library), ...);
}

}  // namespace

void register_view_autograd() {
  namespace ops = at::_ops;
  torch::Library& library = kernels_for(c10::DispatchKey::AutogradXLA);
  wrap_strided<ops::alias, ops::as_strided, ops::diagonal, ops::expand, ops::permute,
               ops::select_int, ops::slice_Tensor, ops::split_Tensor, ops::split_with_sizes,
               ops::squeeze, ops::squeeze_dim, ops::squeeze_dims, ops::t, ops::transpose_int,
               ops::unbind_int, ops::unfold, ops::unsqueeze, ops::view, ops::_reshape_alias>(
      library);
  wrap_reinterpreting<ops::view_as_real, ops::view_as_complex, ops::_conj, ops::_neg_view>(library);
}

}  // namespace quickmatch::bridge
