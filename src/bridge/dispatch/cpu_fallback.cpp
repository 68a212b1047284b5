#include "bridge/dispatch/cpu_fallback.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/empty_strided.h>

#include <c10/core/CPUAllocator.h>

#include <span>

#include "backend/time_ledger.h"
#include "bridge/device/generator.h"
#include "bridge/device/transfers.h"
#include "bridge/dispatch/plain_dispatch.h"
#include "lazy/engine_lock.h"

namespace quickmatch::bridge {
namespace {

// Moves the new tensors out of a finished call's stack.
std::vector<at::Tensor> take_results(Stack returned, const std::vector<Return>& returns) {
  std::vector<at::Tensor> results;
  for (size_t index = 0; index < returns.size(); ++index) {
    c10::IValue& value = returned[index];
    if (returns[index].kind == Return::Kind::Tensor) {
      results.push_back(value.isTensor() ? std::move(value).toTensor() : at::Tensor());
    } else if (returns[index].kind == Return::Kind::List) {
      for (const c10::IValue& element : value.toListRef()) {
        results.push_back(element.isTensor() ? element.toTensor() : at::Tensor());
      }
    }
  }
  return results;
}

// A tensor that the kernel may keep has memory of its own, or holds the memory that it shares.
at::Tensor operand_tensor(const HostMemory& memory, const Geometry& geometry, bool may_be_kept) {
  if (!may_be_kept) return host_tensor(memory.get(), geometry);
  const int64_t bytes = span_bytes(geometry);
  HostMemory owner = memory;
  if (owner.use_count() == 0) {
    owner = allocate(bytes);
    at::Tensor copy = host_tensor(owner.get(), {at::kByte, {bytes}, {1}});
    copy.copy_(host_tensor(memory.get(), {at::kByte, {bytes}, {1}}));
  }
  return tensor_on(storage_on(std::move(owner), bytes), c10::DispatchKey::CPU, geometry, 0);
}

// A tensor that was updated in place stays valid for a kernel that has kept it.
void move_out_if_kept(const at::Tensor& tensor) {
  if (tensor.use_count() == 1 && tensor.storage().use_count() == 1) return;
  const size_t bytes = tensor.storage().nbytes();
  c10::DataPtr own = c10::GetCPUAllocator()->clone(tensor.storage().data(), bytes);
  tensor.storage().set_data_ptr_noswap(std::move(own));
}

at::Tensor as_byte_tensor(const c10::Storage& storage) {
  return at::empty({0}, at::kByte).set_(storage);
}

}  // namespace

HostCall::Function fallback_function(const Arguments& arguments, const Signature& signature) {
  std::vector<lazy::Footprint> operands(signature.tensors.begin(),
                                        signature.tensors.begin() + signature.arguments);
  return [cpu_call = CpuCall(arguments), operands = std::move(operands),
          expected = signature.results, returns = signature.returns,
          takes_key = signature.takes_key](std::span<const HostMemory> memory,
                                           std::span<const int64_t> scalars,
                                           std::span<HostMemory> outputs) {
    const PlainDispatch plain;
    std::vector<at::Tensor> tensors;
    auto data = memory.begin();
    auto output = outputs.begin();
    for (size_t index = 0; index < operands.size(); ++index) {
      const Geometry& geometry = cpu_call.tensor_arguments()[index].geometry;
      const bool is_empty = operands[index].bytes == 0;
      tensors.push_back(is_empty
                            ? at::empty_strided(geometry.sizes, geometry.strides, geometry.type)
                            : operand_tensor(*data++, geometry,
                                             cpu_call.op().is_custom && !operands[index].written));
      if (!is_empty && operands[index].written) ++output;
    }
    const int64_t key = takes_key ? scalars[cpu_call.scalar_count()] : 0;
    std::optional<SeededDefaultGenerator> seeded;
    if (cpu_call.op().is_custom) seeded.emplace(key);
    std::vector<at::Tensor> results = take_results(cpu_call.call(tensors, scalars, key), returns);
    for (size_t index = 0; cpu_call.op().is_custom && index < operands.size(); ++index) {
      if (operands[index].written) move_out_if_kept(tensors[index]);
    }
    for (size_t index = 0; index < expected.size(); ++index) {
      const Geometry& geometry = expected[index];
      if (!geometry.defined() || product(geometry.sizes) == 0) continue;
      TORCH_CHECK(index < results.size() && results[index].defined() &&
                      results[index].sizes() == at::IntArrayRef(geometry.sizes),
                  cpu_call.op().name, ": the CPU kernel's result ", index,
                  " does not have the size that was recorded for it, ",
                  at::IntArrayRef(geometry.sizes));
      TORCH_CHECK(results[index].scalar_type() == geometry.type, cpu_call.op().name,
                  ": the CPU kernel's result ", index, " is a ", results[index].scalar_type(),
                  " tensor, but its fake kernel gave a ", geometry.type, " one");
      *output++ = take_memory(std::move(results[index]), geometry);
    }
  };
}

Stack run_on_cpu(const Arguments& arguments, ResultMetadata& metadata) {
  const Charge charge(Activity::Fallbacks);
  const Operator& op = arguments.op;
  TORCH_CHECK_NOT_IMPLEMENTED(!op.returns_views, op.name,
                              " returns a view, and has no kernel for the xla device");
  const CpuCall cpu_call(arguments);
  const auto is_written = [&](size_t index) {
    return op.parameters[arguments.tensors[index].place.argument].is_written;
  };
  const auto storage_of = [&](size_t index) {
    return locate(*arguments.tensors[index].tensor,
                  cpu_call.tensor_arguments()[index].geometry.footprint().bytes)
        .storage;
  };
  const lazy::BlockingScope blocking;
  const PlainDispatch plain;

  // Buffers are immutable, so the kernel writes to a copy.
  std::unordered_map<lazy::Storage*, c10::Storage> copies;
  for (size_t index = 0; index < arguments.tensors.size(); ++index) {
    if (!is_written(index)) continue;
    lazy::flush();  // an earlier call that fails must prevent this write
    lazy::Storage* const storage = storage_of(index);
    if (storage == nullptr || copies.contains(storage)) continue;
    copies.emplace(storage, as_byte_tensor(host_storage(*storage)).clone().storage());
  }
  std::vector<at::Tensor> tensors;
  tensors.reserve(arguments.tensors.size());
  for (size_t index = 0; index < arguments.tensors.size(); ++index) {
    const at::Tensor& tensor = *arguments.tensors[index].tensor;
    const auto copy = copies.empty() ? copies.end() : copies.find(storage_of(index));
    tensors.push_back(copy != copies.end() ? host_view(tensor, copy->second)
                      : tensor.numel() > 0 ? host_view(tensor)
                                           : at::empty_strided(tensor.sizes(), tensor.strides(),
                                                               tensor.scalar_type()));
  }

  Stack returned =
      cpu_call.call(tensors, arguments.scalars, op.has_generator ? draw_key(arguments.values) : 0);
  metadata = metadata_of(op, returned);
  note_resizes(cpu_call, tensors, metadata);
  for (const auto& [storage, copy] : copies) upload(as_byte_tensor(copy), *storage);
  for (const auto& [index, geometry] : metadata.resizes) {
    const at::Tensor& tensor = *arguments.tensors[index].tensor;
    resize_to(tensor, geometry.sizes, at::IntArrayRef(geometry.strides));
    tensor.copy_(tensors[index]);
  }

  for (size_t index = 0; index < returned.size(); ++index) {
    c10::IValue& value = returned[index];
    const Return::Kind kind = metadata.returns[index].kind;
    if (kind == Return::Kind::Argument) {
      value = {};
    } else if (kind == Return::Kind::Tensor) {
      value = adopt(std::move(value).toTensor());
    } else if (kind == Return::Kind::List) {
      std::vector<at::Tensor> list = std::move(value).toTensorVector();
      value = {};
      for (at::Tensor& element : list) element = adopt(std::move(element));
      value = std::move(list);
    }
  }
  return returned;
}

}  // namespace quickmatch::bridge
