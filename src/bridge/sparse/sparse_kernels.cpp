// Gives a kernel on the device to each operator that has one for the CPU's sparse tensors.
#include <ATen/Context.h>
#include <ATen/ops/_to_copy_native.h>
#include <fnmatch.h>

#include <algorithm>

#include "bridge/device/kernel_library.h"
#include "bridge/device/tensors.h"
#include "bridge/dispatch/plain_dispatch.h"
#include "bridge/dispatch/record_call.h"
#include "bridge/registration.h"
#include "bridge/sparse/sparse_arithmetic.h"
#include "bridge/sparse/sparse_fallback.h"
#include "bridge/sparse/sparse_parts.h"

namespace quickmatch::bridge {
namespace {

using at::Tensor;
using c10::DispatchKey;
using c10::OperatorHandle;
using std::optional;
using torch::CppFunction;
using torch::jit::Stack;
using Patterns = std::initializer_list<const char*>;

// The CPU's kernels for these reach the elements only through other operators, so suit any device.
constexpr Patterns kPortableForCoordinates = {"_sparse_coo_tensor_with_dims*",
                                              "empty.memory_format",
                                              "empty_like",
                                              "sparse_dim",
                                              "dense_dim",
                                              "_dim[IV]",
                                              "_nnz",
                                              "is_coalesced",
                                              "_coalesced_",
                                              "indices",
                                              "values",
                                              "_indices",
                                              "_values",
                                              "sparse_resize_*",
                                              "resize_as_sparse_",
                                              "copy_sparse_to_sparse_",
                                              "copy_",
                                              "clone",
                                              "zero_",
                                              "neg",
                                              "neg_",
                                              "neg.out",
                                              "_to_dense",
                                              "permute",
                                              "unsqueeze"};
constexpr Patterns kPortableForCompressed = {"sparse_dim",   "dense_dim",   "_nnz", "values",
                                             "c???_indices", "???_indices", "copy_"};
// These take dense tensors, and their composite kernels refuse this device.
constexpr Patterns kCompressedConstructors = {
    "*sparse_compressed_tensor.*", "sparse_[bc]s[cr]_tensor.*", "_sparse_compressed_tensor_unsafe",
    "_sparse_[bc]s[cr]_tensor_unsafe"};
constexpr Patterns kOtherRefusers = {"_validate_sparse_compressed_tensor_args",
                                     "_validate_sparse_[bc]s[cr]_tensor_args"};

bool is_among(Patterns patterns, const std::string& name) {
  return std::ranges::any_of(patterns, [&](const char* pattern) {
    return fnmatch(pattern, name.c_str() + std::size("aten::") - 1, 0) == 0;
  });
}

template <DispatchKey kKey>
void run_kernel_for(const OperatorHandle& handle, Stack* stack) {
  handle.callBoxedForDispatchKey(kKey, *stack);
}

void record_or_fall_back(const OperatorHandle& handle, Stack* stack) {
  const size_t count = handle.schema().arguments().size();
  const PlainDispatch plain;
  Tensor result =
      sparse_rule_for(c10::toString(handle.operator_name()))(torch::jit::last(*stack, count));
  if (!result.defined()) return run_sparse_on_cpu(handle, stack);
  torch::jit::drop(*stack, count);
  stack->emplace_back(std::move(result));
}

// The result shares the three tensors. PyTorch's kernel works out whatever else was not given, and
// makes the checks that were asked for.
void construct_compressed(const OperatorHandle& handle, Stack* stack) {
  const size_t count = handle.schema().arguments().size();
  const Stack given = torch::jit::last(*stack, count).vec();
  const auto argument = [&](const char* name) {
    const optional<int> index = handle.schema().argumentIndexWithName(name);
    return index ? given[*index] : c10::IValue();
  };
  SparseParts parts{.tensors = {given[0].toTensor(), given[1].toTensor(), given[2].toTensor()}};
  const c10::IValue type = argument("dtype");
  const bool is_complete = argument("size").isList() && !argument("layout").isNone() &&
                           argument("layout").toLayout() != at::kStrided &&
                           argument("layout").toLayout() != at::kSparse && !type.isNone() &&
                           type.toScalarType() == parts.values().scalar_type();
  if (is_complete && at::globalContext().checkSparseTensorInvariants() != true) {
    for (const Tensor& each : parts.tensors) require_on_device(each, handle.operator_name().name);
    parts.layout = argument("layout").toLayout();
    parts.sizes = argument("size").toIntVector();
    torch::jit::drop(*stack, count);
  } else {
    run_sparse_on_cpu(handle, stack);
    const Tensor checked = torch::jit::pop(*stack).toTensor();
    parts.layout = checked.layout();
    parts.sizes = checked.sizes().vec();
  }
  stack->emplace_back(parts.assemble());
}

void embedding_bag_backward(const OperatorHandle& handle, Stack* stack) {
  const size_t count = handle.schema().arguments().size();
  const int flag = handle.schema().argumentIndexWithName("sparse").value();
  if (torch::jit::last(*stack, count)[flag].toBool()) return run_sparse_on_cpu(handle, stack);
  const Results results = record_call(operator_for(handle), torch::jit::last(*stack, count));
  torch::jit::drop(*stack, count);
  stack->push_back(results.front());
}

Tensor sparse_to_copy(const Tensor& self, optional<at::ScalarType> type,
                      optional<at::Layout> layout, optional<at::Device> place,
                      optional<bool> pin_memory, bool non_blocking,
                      optional<at::MemoryFormat> format) {
  const at::Device target = place.value_or(self.device());
  if (layout.value_or(self.layout()) != self.layout() || pin_memory.value_or(false) ||
      format.value_or(at::MemoryFormat::Preserve) != at::MemoryFormat::Preserve ||
      !(target.is_cpu() || target.is_xla())) {
    return at::native::_to_copy(self, type, layout, place, pin_memory, non_blocking, format);
  }
  SparseParts parts = SparseParts::of(self);
  for (Tensor& each : parts.tensors) {
    const at::ScalarType own = each.scalar_type();
    each = each.to(target, &each == &parts.values() ? type.value_or(own) : own, false, true);
  }
  return parts.assemble();
}

}  // namespace

void register_sparse_kernels() {
  register_csr_matmul();
  for (const DispatchKey key : {DispatchKey::SparseXLA, DispatchKey::SparseCsrXLA})
    kernels_for(key, "_").fallback(CppFunction::makeFromBoxedFunction<run_sparse_on_cpu>());
  // The dispatcher would prefer a composite kernel to that, so the CPU's own are named one by one.
  torch::Library& coordinates = kernels_for(DispatchKey::SparseXLA);
  torch::Library& compressed = kernels_for(DispatchKey::SparseCsrXLA);
  torch::Library& dense = kernels_for(DispatchKey::XLA);
  torch::Library& autograd = kernels_for(DispatchKey::AutogradXLA);
  for (torch::Library* each : {&coordinates, &compressed})
    each->impl("_to_copy", TORCH_FN(sparse_to_copy));
  for (const char* name :
       {"zeros", "zeros_like"})  // whose composite kernels refuse this device too
    compressed.impl(name, CppFunction::makeFromBoxedFunction<run_sparse_on_cpu>());
  dense.impl("_embedding_bag_backward",
             CppFunction::makeFromBoxedFunction<embedding_bag_backward>());

  for (const c10::OperatorName& full_name : c10::Dispatcher::singleton().getAllOpNames()) {
    const auto handle = c10::Dispatcher::singleton().findSchema(full_name);
    if (!handle || !full_name.name.starts_with("aten::")) continue;
    const bool takes_coordinates = handle->hasKernelForDispatchKey(DispatchKey::SparseCPU);
    const bool takes_compressed = handle->hasKernelForDispatchKey(DispatchKey::SparseCsrCPU);
    if (!takes_coordinates && !takes_compressed &&
        full_name.name.find("sparse") == std::string::npos)
      continue;
    const std::string name = c10::toString(full_name);
    const auto usual = [&] {
      if (is_among(kCompressedConstructors, name))
        return CppFunction::makeFromBoxedFunction<construct_compressed>();
      return sparse_rule_for(name) != nullptr
                 ? CppFunction::makeFromBoxedFunction<record_or_fall_back>()
                 : CppFunction::makeFromBoxedFunction<run_sparse_on_cpu>();
    };
    if (takes_coordinates) {
      coordinates.impl(
          name.c_str(),
          is_among(kPortableForCoordinates, name)
              ? CppFunction::makeFromBoxedFunction<run_kernel_for<DispatchKey::SparseCPU>>()
              : usual());
    }
    const bool refuses = is_among(kCompressedConstructors, name) || is_among(kOtherRefusers, name);
    if (takes_compressed || refuses) {
      compressed.impl(
          name.c_str(),
          is_among(kPortableForCompressed, name)
              ? CppFunction::makeFromBoxedFunction<run_kernel_for<DispatchKey::SparseCsrCPU>>()
              : usual());
    }
    const bool converts =
        name.starts_with("aten::_to_sparse") && (takes_coordinates || takes_compressed);
    if (refuses || converts) dense.impl(name.c_str(), usual());
    if (refuses && handle->hasKernelForDispatchKey(DispatchKey::CompositeImplicitAutograd))
      autograd.impl(name.c_str(), usual());
  }
}

}  // namespace quickmatch::bridge
