#include "bridge/dispatch/cpu_fallback.h"

#include <ATen/EmptyTensor.h>
#include <ATen/ops/empty_strided.h>

#include <c10/core/CPUAllocator.h>

#include <cstring>
#include <span>
#include <unordered_map>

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

// Buffers are immutable, so a kernel that runs at once writes to copies of their storages.
class WrittenCopies {
 public:
  explicit WrittenCopies(const Arguments& arguments) : arguments_(arguments) {
    for (const auto& [tensor, place] : arguments.tensors) {
      if (!arguments.op.parameters[place.argument].is_written) continue;
      lazy::flush();  // an earlier call that fails must prevent this write
      lazy::Storage* const storage = storage_of(*tensor);
      if (storage == nullptr || copies_.contains(storage)) continue;
      Copy copy{lazy::contents(*storage), at::detail::empty_cpu({storage->bytes}, at::kByte)};
      if (copy.original) {
        download(*copy.original, 0, storage->bytes, copy.bytes.mutable_data_ptr());
      } else {
        std::memset(copy.bytes.mutable_data_ptr(), 0, storage->bytes);
      }
      copies_.try_emplace(storage, std::move(copy));
    }
  }

  // The CPU tensor that the kernel gets for one of the call's.
  at::Tensor stand_in(const at::Tensor& tensor) const {
    const auto copy = copies_.empty() ? copies_.end() : copies_.find(storage_of(tensor));
    if (copy != copies_.end()) return host_view(tensor, copy->second.bytes.storage());
    if (tensor.numel() > 0) return host_view(tensor);
    return at::empty_strided(tensor.sizes(), tensor.strides(), tensor.scalar_type());
  }

  void commit() && {
    for (auto& [storage, copy] : copies_) {
      const at::Tensor written = adopt(std::move(copy.bytes));
      if (!lazy::replace_contents(*storage, copy.original, lazy::contents(*storage_of(written))))
        write_elements(*storage, written);
    }
  }

 private:
  struct Copy {
    BufferRef original;
    at::Tensor bytes;
  };

  // Another thread has written to the storage meanwhile, and its elements must be kept.
  void write_elements(const lazy::Storage& storage, const at::Tensor& written) const {
    for (const auto& [tensor, place] : arguments_.tensors) {
      if (!arguments_.op.parameters[place.argument].is_written || storage_of(*tensor) != &storage)
        continue;
      const at::Tensor source = alias_of(written, Geometry::of(*tensor), locate(*tensor, 1).offset);
      copy_lazy_bits(*tensor, source);
      tensor->copy_(source);
    }
  }

  static lazy::Storage* storage_of(const at::Tensor& tensor) {
    return locate(tensor, span_bytes(Geometry::of(tensor))).storage;
  }

  const Arguments& arguments_;
  std::unordered_map<lazy::Storage*, Copy> copies_;
};

void adopt_results(const Operator& op, Stack& returned) {
  const auto adopted = [&](at::Tensor result) {
    require_strided(op, result);
    return adopt(std::move(result));
  };
  for (size_t index = 0; index < returned.size(); ++index) {
    c10::IValue& value = returned[index];
    if (op.returned_arguments[index]) {
      value = {};
    } else if (value.isTensor()) {
      value = adopted(std::move(value).toTensor());
    } else if (value.isTensorList()) {
      std::vector<at::Tensor> list = std::move(value).toTensorVector();
      value = {};
      for (at::Tensor& element : list) element = adopted(std::move(element));
      value = std::move(list);
    }
  }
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

Stack run_on_cpu(const Arguments& arguments, ResultMetadata* metadata) {
  const Charge charge(Activity::Fallbacks);
  const Operator& op = arguments.op;
  TORCH_CHECK_NOT_IMPLEMENTED(!op.returns_views, op.name,
                              " returns a view, and has no kernel for the xla device");
  const lazy::BlockingScope blocking;
  const PlainDispatch plain;
  WrittenCopies copies(arguments);
  Stack stack;
  stack.reserve(arguments.values.size());
  for (const c10::IValue& each : arguments.values) {
    const bool is_replaced = each.isTensor() && each.toTensor().is_xla();
    stack.push_back(is_replaced ? c10::IValue() : each);  // a new reference would take the GIL
  }
  c10::SmallVector<at::Tensor, 6> stand_ins;
  for (const auto& [tensor, place] : arguments.tensors)
    set_value_at(stack, place, stand_ins.emplace_back(copies.stand_in(*tensor)));

  call_cpu_kernel(op, stack, op.has_generator ? draw_key(arguments.values) : 0);
  const Resizes resizes = resizes_of(arguments, stand_ins);
  if (metadata != nullptr) {
    *metadata = metadata_of(op, stack);
    metadata->resizes = resizes;
  }
  adopt_results(op, stack);
  if (resizes.empty()) stand_ins.clear();  // so that the copies need not be copied again
  std::move(copies).commit();
  for (const auto& [index, geometry] : resizes) {
    const at::Tensor& tensor = *arguments.tensors[index].tensor;
    resize_to(tensor, geometry.sizes, at::IntArrayRef(geometry.strides));
    tensor.copy_(stand_ins[index]);
  }
  return stack;
}

}  // namespace quickmatch::bridge
