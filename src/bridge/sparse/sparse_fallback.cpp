#include "bridge/sparse/sparse_fallback.h"

#include "backend/time_ledger.h"
#include "bridge/device/transfers.h"
#include "bridge/dispatch/plain_dispatch.h"
#include "bridge/dispatch/record_call.h"
#include "bridge/sparse/sparse_parts.h"
#include "lazy/flush_policy.h"

namespace quickmatch::bridge {
namespace {

using at::Tensor;

// Applies `move` to a dense tensor, or to each part of a sparse one.
Tensor moved(Tensor tensor, const std::function<Tensor(Tensor)>& move) {
  if (tensor.layout() == at::kStrided) return move(std::move(tensor));
  SparseParts parts = SparseParts::of(tensor);
  tensor.reset();  // `move` can take over a part that nothing else holds
  for (Tensor& each : parts.tensors) each = move(std::move(each));
  return parts.assemble();
}

c10::IValue map_tensors(const c10::IValue& value, const std::function<Tensor(const Tensor&)>& map) {
  if (value.isTensor()) return value.toTensor().defined() ? map(value.toTensor()) : value;
  if (!value.isList()) return value;
  const c10::impl::GenericList list = value.toList().copy();
  for (size_t index = 0; index < list.size(); ++index)
    list.set(index, map_tensors(list[index], map));
  return list;
}

Tensor to_device(const Tensor& tensor) { return tensor.to(device()); }

// An argument that the kernel writes, and its copy on the host.
class WrittenTensor {
 public:
  explicit WrittenTensor(Tensor target)
      : target_(std::move(target)), copy_(moved(target_, [](const Tensor& x) { return x.cpu(); })) {
    if (target_.layout() != at::kStrided) before_ = SparseParts::of(copy_);
  }
  const Tensor& copy() const { return copy_; }

  // A part that the kernel changed in place is changed in place here too, for the sake of its
  // views.
  void write_back() const {
    if (target_.layout() == at::kStrided) {
      if (target_.sizes() != copy_.sizes()) target_.resize_(copy_.sizes());
      target_.copy_(copy_);
      return;
    }
    const SparseParts old = SparseParts::of(target_);
    SparseParts parts = SparseParts::of(copy_);
    for (size_t index = 0; index < parts.tensors.size(); ++index) {
      Tensor& part = parts.tensors[index];
      const bool is_in_place =
          part.is_alias_of(before_.tensors[index]) && part.sizes() == old.tensors[index].sizes();
      part = is_in_place ? old.tensors[index].copy_(part) : to_device(part);
    }
    parts.assign_to(target_);
  }

 private:
  Tensor target_;
  Tensor copy_;
  SparseParts before_;
};

}  // namespace

void run_sparse_on_cpu(const c10::OperatorHandle& handle, torch::jit::Stack* stack) {
  const Charge charge(Activity::Fallbacks);
  const Operator& op = operator_for(handle);
  count_eager_fallback(op, "it takes or gives a sparse tensor");
  const lazy::FlushScope flush_scope({kNeedsValues, op.name});
  const bool has_gradients = c10::GradMode::is_enabled();
  const PlainDispatch plain;
  const torch::jit::Stack given = torch::jit::pop(*stack, op.parameters.size());
  std::vector<WrittenTensor> written;
  torch::jit::Stack values;
  for (size_t index = 0; index < given.size(); ++index) {
    const bool is_device = given[index].isDevice() && given[index].toDevice().is_xla();
    const auto to_host = [&](const Tensor& tensor) -> Tensor {
      const bool is_written = op.parameters[index].is_written;
      const bool is_number = tensor.is_cpu() && tensor.dim() == 0 && !is_written;
      if (is_number) return tensor;
      require_on_device(tensor, op.name);
      if (is_written) return written.emplace_back(tensor).copy();
      const Tensor view = moved(tensor, [](const Tensor& x) { return host_view(x); });
      return tensor.requires_grad() && has_gradients ? view.set_requires_grad(true) : view;
    };
    values.push_back(is_device ? c10::Device(at::kCPU) : map_tensors(given[index], to_host));
  }
  {
    // Autograd stays off, but a kernel may ask whether to keep what its backward pass will need.
    const c10::AutoGradMode as_at_the_call(has_gradients);
    handle.callBoxed(values);
  }
  for (const WrittenTensor& each : written) each.write_back();
  for (size_t index = 0; index < values.size(); ++index) {
    const std::optional<int> argument = op.returned_arguments[index];
    c10::IValue& value = values[index];
    if (argument && op.parameters[*argument].is_written) {
      stack->push_back(given[*argument]);
    } else if (value.isTensor() && value.toTensor().defined()) {
      stack->emplace_back(moved(std::move(value).toTensor(), adopt));
    } else {
      stack->push_back(map_tensors(value, [](const Tensor& x) { return moved(x, adopt); }));
    }
  }
}

}  // namespace quickmatch::bridge
