#include "bridge/dispatch/result_metadata.h"

#include <ATen/ops/empty_strided.h>

#include "bridge/dispatch/plain_dispatch.h"
#include "lazy/engine_lock.h"

namespace quickmatch::bridge {
namespace {

// Many kernels trust their indices, lengths and offsets, so dummy integers are safe only for
// elementwise operators, and for structured ones, whose indices may be zero.
bool can_run_on_dummy_data(const Arguments& arguments) {
  const Operator& op = arguments.op;
  if (op.is_pointwise || (op.structured && !op.has(Quirk::TakesPivots))) return true;
  return std::ranges::all_of(arguments.tensors, [&](const Arguments::DeviceTensor& each) {
    const bool is_out = op.parameters[each.place.argument].is_out;
    return is_out || each.tensor->is_floating_point() || each.tensor->is_complex();
  });
}

at::Tensor dummy_tensor(const Geometry& geometry, bool on_meta) {
  const at::TensorOptions options = at::dtype(geometry.type).device(on_meta ? at::kMeta : at::kCPU);
  return at::empty_strided(geometry.sizes, geometry.strides, options);
}

}  // namespace

void require_strided(const Operator& op, const at::Tensor& result) {
  if (!result.defined()) return;
  TORCH_CHECK_NOT_IMPLEMENTED(!result.is_quantized(), op.name,
                              ": the xla device does not support quantized tensors");
  TORCH_CHECK_NOT_IMPLEMENTED(!result.is_nested(), op.name,
                              ": the xla device does not support nested tensors");
  TORCH_CHECK_NOT_IMPLEMENTED(result.layout() != at::kMkldnn, op.name,
                              ": the xla device does not support mkldnn tensors");
  TORCH_CHECK_NOT_IMPLEMENTED(result.layout() == at::kStrided, op.name,
                              ": on the xla device, this operator cannot give a sparse tensor");
}

ResultMetadata metadata_of(const Operator& op, const Stack& returned) {
  ResultMetadata metadata;
  const auto add_result = [&](const c10::IValue& value) {
    const at::Tensor tensor = value.isTensor() ? value.toTensor() : at::Tensor();
    require_strided(op, tensor);
    metadata.results.push_back(Geometry::dense_like(tensor));
  };
  for (size_t index = 0; index < returned.size(); ++index) {
    const c10::IValue& value = returned[index];
    if (op.returned_arguments[index]) {
      metadata.returns.push_back({Return::Kind::Argument});
    } else if (value.isTensorList()) {
      for (const c10::IValue& element : value.toListRef()) add_result(element);
      metadata.returns.push_back({Return::Kind::List, static_cast<int>(value.toListRef().size())});
    } else if (value.isTensor()) {
      add_result(value);
      metadata.returns.push_back({Return::Kind::Tensor});
    } else {
      metadata.returns.push_back({Return::Kind::Zero});
    }
  }
  return metadata;
}

Resizes resizes_of(const Arguments& arguments, std::span<const at::Tensor> stand_ins) {
  Resizes resizes;
  for (int index = 0; index < std::ssize(stand_ins); ++index) {
    if (stand_ins[index].sizes() != arguments.tensors[index].tensor->sizes())
      resizes.emplace_back(index, Geometry::of(stand_ins[index]));
  }
  return resizes;
}

std::optional<ResultMetadata> dry_run(const Arguments& arguments) {
  const bool on_meta = arguments.op.is_described_by_fake_kernel;
  if (!on_meta && !can_run_on_dummy_data(arguments)) return std::nullopt;
  const lazy::BlockingScope blocking;
  const PlainDispatch plain;
  const CpuCall cpu_call(arguments);
  try {
    std::vector<at::Tensor> tensors;
    for (const CpuCall::TensorArgument& argument : cpu_call.tensor_arguments()) {
      const at::Tensor& tensor = tensors.emplace_back(dummy_tensor(argument.geometry, on_meta));
      const bool may_be_index = at::isIntegralType(argument.geometry.type, /*includeBool=*/false) &&
                                !arguments.op.is_pointwise;
      const int64_t span = argument.geometry.footprint().bytes / tensor.element_size();
      if (!on_meta) tensor.as_strided({span}, {1}).fill_(may_be_index ? 0 : 1);
    }
    ResultMetadata metadata =
        metadata_of(arguments.op, cpu_call.call(tensors, arguments.scalars, 0));
    metadata.resizes = resizes_of(arguments, tensors);
    return metadata;
  } catch (const std::exception&) {
    return std::nullopt;  // running on the real data will decide
  }
}

}  // namespace quickmatch::bridge
