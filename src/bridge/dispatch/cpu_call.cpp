#include "bridge/dispatch/cpu_call.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/ops/scalar_tensor.h>

#include <bit>

namespace quickmatch::bridge {
namespace {

c10::IValue boxed(const ScalarSite& site, int64_t word) {
  const at::Scalar number = site.kind == DType::F64    ? at::Scalar(std::bit_cast<double>(word))
                            : site.kind == DType::Bool ? at::Scalar(word != 0)
                                                       : at::Scalar(word);
  if (site.tensor == at::ScalarType::Undefined) return number;
  at::Tensor tensor = at::scalar_tensor(number, site.tensor);
  tensor.unsafeGetTensorImpl()->set_wrapped_number(site.is_wrapped);
  return tensor;
}

}  // namespace

void call_cpu_kernel(const Operator& op, Stack& stack, int64_t key) {
  for (size_t index = 0; index < stack.size(); ++index) {
    c10::IValue& value = stack[index];
    if (value.isDevice() && value.toDevice().is_xla()) value = c10::Device(c10::kCPU);
    if (op.parameters[index].is_generator)
      value = at::make_generator<at::CPUGeneratorImpl>(static_cast<uint64_t>(key));
  }
  try {
    op.handle().callBoxed(stack);
  } catch (const c10::Error& error) {
    // The CPU allocator's exception has no type of its own.
    TORCH_CHECK_WITH(OutOfMemoryError,
                     error.msg().find("can't allocate memory") == std::string::npos, error.msg());
    throw;
  }
}

CpuCall::CpuCall(const Arguments& arguments)
    : op_(arguments.op),
      state_(arguments.state),
      values_(arguments.values.vec()),
      scalars_(arguments.scalar_sites) {
  for (const auto& [tensor, place] : arguments.tensors) {
    tensor_arguments_.push_back(
        {place, Geometry::of(*tensor), tensor->is_conj(), tensor->is_neg()});
    set_value_at(values_, place, at::Tensor());
  }
  for (const ScalarSite& site : scalars_) {
    if (site.tensor != at::ScalarType::Undefined) set_value_at(values_, site.place, at::Tensor());
  }
  for (size_t index = 0; index < values_.size(); ++index) {
    c10::IValue& value = values_[index];
    if (op_.parameters[index].is_generator) value = {};
    if (value.isList()) value = value.toList().copy();  // its owner may change it
  }
}

Stack CpuCall::call(const std::vector<at::Tensor>& tensors, std::span<const int64_t> scalars,
                    int64_t key) const {
  Stack stack = values_;
  for (size_t index = 0; index < tensor_arguments_.size(); ++index) {
    const TensorArgument& argument = tensor_arguments_[index];
    tensors[index]._set_conj(argument.is_conj);
    tensors[index]._set_neg(argument.is_neg);
    set_value_at(stack, argument.place, tensors[index]);
  }
  for (size_t index = 0; index < scalars_.size(); ++index) {
    set_value_at(stack, scalars_[index].place, boxed(scalars_[index], scalars[index]));
  }
  const GlobalStateScope as_at_the_call(state_);
  call_cpu_kernel(op_, stack, key);
  return stack;
}

}  // namespace quickmatch::bridge
