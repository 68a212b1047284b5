#include "bridge/dispatch/cpu_fallback.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_strided.h>
#include <ATen/ops/scalar_tensor.h>

#include <bit>

#include "bridge/device/generator.h"
#include "bridge/device/process.h"
#include "bridge/dispatch/plain_dispatch.h"

namespace quickmatch::bridge {
namespace {

// A call's arguments, with holes for its device tensors and scalars.
class Pattern {
 public:
  struct Hole {
    Place place;
    Geometry geometry;
    bool is_conj;
    bool is_neg;
  };

  explicit Pattern(const Arguments& arguments)
      : op_(arguments.op), values_(arguments.values.vec()), scalars_(arguments.scalar_sites) {
    for (const auto& [tensor, place] : arguments.tensors) {
      holes_.push_back({place, Geometry::of(*tensor), tensor->is_conj(), tensor->is_neg()});
      set_value_at(values_, place, at::Tensor());
    }
    for (const ScalarSite& site : scalars_) {
      if (site.tensor != at::ScalarType::Undefined) set_value_at(values_, site.place, at::Tensor());
    }
    for (size_t index = 0; index < values_.size(); ++index) {
      c10::IValue& value = values_[index];
      if (op_.parameters[index].is_generator) value = {};
      if (value.isDevice() && value.toDevice().is_xla()) value = c10::Device(c10::kCPU);
      if (value.isList()) value = value.toList().copy();  // its owner may change it
    }
  }

  const Operator& op() const { return op_; }
  const std::vector<Hole>& holes() const { return holes_; }
  size_t scalar_count() const { return scalars_.size(); }

  Stack call(const std::vector<at::Tensor>& tensors, std::span<const int64_t> scalars,
             int64_t key) const {
    Stack stack = values_;
    for (size_t index = 0; index < holes_.size(); ++index) {
      tensors[index]._set_conj(holes_[index].is_conj);
      tensors[index]._set_neg(holes_[index].is_neg);
      set_value_at(stack, holes_[index].place, tensors[index]);
    }
    for (size_t index = 0; index < scalars_.size(); ++index) {
      set_value_at(stack, scalars_[index].place, boxed(scalars_[index], scalars[index]));
    }
    for (size_t index = 0; index < stack.size(); ++index) {
      if (!op_.parameters[index].is_generator) continue;
      stack[index] = at::make_generator<at::CPUGeneratorImpl>(static_cast<uint64_t>(key));
    }
    try {
      op_.handle().callBoxed(stack);
    } catch (const c10::Error& error) {
      // The CPU allocator's exception has no type of its own.
      TORCH_CHECK_WITH(OutOfMemoryError,
                       error.msg().find("can't allocate memory") == std::string::npos, error.msg());
      throw;
    }
    return stack;
  }

 private:
  static c10::IValue boxed(const ScalarSite& site, int64_t word) {
    const at::Scalar number = site.kind == DType::F64    ? at::Scalar(std::bit_cast<double>(word))
                              : site.kind == DType::Bool ? at::Scalar(word != 0)
                                                         : at::Scalar(word);
    if (site.tensor == at::ScalarType::Undefined) return number;
    at::Tensor tensor = at::scalar_tensor(number, site.tensor);
    tensor.unsafeGetTensorImpl()->set_wrapped_number(site.is_wrapped);
    return tensor;
  }

  const Operator& op_;
  Stack values_;
  std::vector<Hole> holes_;
  llvm::SmallVector<ScalarSite, 4> scalars_;
};

void require_strided(const Operator& op, const at::Tensor& result) {
  if (!result.defined()) return;
  TORCH_CHECK_NOT_IMPLEMENTED(!result.is_quantized(), op.name,
                              ": the xla device does not support quantized tensors");
  TORCH_CHECK_NOT_IMPLEMENTED(!result.is_nested(), op.name,
                              ": the xla device does not support nested tensors");
  TORCH_CHECK_NOT_IMPLEMENTED(result.layout() != at::kMkldnn, op.name,
                              ": the xla device does not support mkldnn tensors");
  TORCH_CHECK_NOT_IMPLEMENTED(result.layout() == at::kStrided, op.name,
                              ": the xla device does not support sparse tensors");
}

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

void note_resizes(const Pattern& pattern, const std::vector<at::Tensor>& tensors,
                  Observation& observation) {
  for (int index = 0; index < std::ssize(tensors); ++index) {
    if (tensors[index].sizes() == at::IntArrayRef(pattern.holes()[index].geometry.sizes)) continue;
    observation.resizes.emplace_back(index, Geometry::of(tensors[index]));
  }
}

// Many kernels trust their indices, lengths and offsets, so integers are made up only for those
// that are elementwise or structured, which do not.
bool can_run_on_stand_ins(const Arguments& arguments) {
  const Operator& op = arguments.op;
  if (op.is_pointwise || op.structured) return true;
  return std::ranges::all_of(arguments.tensors, [&](const Arguments::DeviceTensor& each) {
    const bool is_out = op.parameters[each.place.argument].is_out;
    return is_out || each.tensor->is_floating_point() || each.tensor->is_complex();
  });
}

at::Tensor stand_in(const Geometry& geometry, bool on_meta) {
  const at::TensorOptions options = at::dtype(geometry.type).device(on_meta ? at::kMeta : at::kCPU);
  return at::empty_strided(geometry.sizes, geometry.strides, options);
}

at::Tensor bytes_of(const c10::Storage& storage) { return at::empty({0}, at::kByte).set_(storage); }

}  // namespace

Observation observe(const Operator& op, const Stack& returned) {
  Observation observation;
  const auto add_result = [&](const c10::IValue& value) {
    const at::Tensor tensor = value.isTensor() ? value.toTensor() : at::Tensor();
    require_strided(op, tensor);
    observation.results.push_back(Geometry::dense_like(tensor));
  };
  for (size_t index = 0; index < returned.size(); ++index) {
    const c10::IValue& value = returned[index];
    if (op.returned_arguments[index]) {
      observation.returns.push_back({Return::Kind::Argument});
    } else if (value.isTensorList()) {
      for (const c10::IValue& element : value.toListRef()) add_result(element);
      observation.returns.push_back(
          {Return::Kind::List, static_cast<int>(value.toListRef().size())});
    } else if (value.isTensor()) {
      add_result(value);
      observation.returns.push_back({Return::Kind::Tensor});
    } else {
      observation.returns.push_back({Return::Kind::Zero});
    }
  }
  return observation;
}

HostCall::Function library_function(const Arguments& arguments, const Signature& signature) {
  std::vector<Footprint> operands(signature.tensors.begin(),
                                  signature.tensors.begin() + signature.arguments);
  return [pattern = Pattern(arguments), operands = std::move(operands),
          expected = signature.results, returns = signature.returns,
          takes_key = signature.takes_key](std::span<void* const> memory,
                                           std::span<const int64_t> scalars,
                                           std::span<HostMemory> outputs) {
    const PlainDispatch plain;
    std::vector<at::Tensor> tensors;
    auto data = memory.begin();
    auto output = outputs.begin();
    for (size_t index = 0; index < operands.size(); ++index) {
      const Geometry& geometry = pattern.holes()[index].geometry;
      const bool is_empty = operands[index].bytes == 0;
      tensors.push_back(is_empty
                            ? at::empty_strided(geometry.sizes, geometry.strides, geometry.type)
                            : host_tensor(*data++, geometry));
      if (!is_empty && operands[index].written) ++output;
    }
    const int64_t key = takes_key ? scalars[pattern.scalar_count()] : 0;
    std::vector<at::Tensor> results = take_results(pattern.call(tensors, scalars, key), returns);
    for (size_t index = 0; index < expected.size(); ++index) {
      const Geometry& geometry = expected[index];
      if (!geometry.defined() || product(geometry.sizes) == 0) continue;
      TORCH_CHECK(index < results.size() && results[index].defined() &&
                      results[index].sizes() == at::IntArrayRef(geometry.sizes),
                  pattern.op().name, ": the CPU kernel's result ", index,
                  " does not have the size that was recorded for it, ",
                  at::IntArrayRef(geometry.sizes));
      *output++ = take_memory(std::move(results[index]), geometry);
    }
  };
}

std::optional<Observation> rehearse(const Arguments& arguments) {
  const bool on_meta = !arguments.op.is_aten;
  if (!on_meta && !can_run_on_stand_ins(arguments)) return std::nullopt;
  const Busy busy;
  const PlainDispatch plain;
  const Pattern pattern(arguments);
  try {
    std::vector<at::Tensor> tensors;
    for (const Pattern::Hole& hole : pattern.holes()) {
      const at::Tensor& tensor = tensors.emplace_back(stand_in(hole.geometry, on_meta));
      const bool may_be_index = at::isIntegralType(hole.geometry.type, /*includeBool=*/false) &&
                                !arguments.op.is_pointwise;
      const int64_t span = hole.geometry.footprint().bytes / tensor.element_size();
      if (!on_meta) tensor.as_strided({span}, {1}).fill_(may_be_index ? 0 : 1);
    }
    Observation observation = observe(arguments.op, pattern.call(tensors, arguments.scalars, 0));
    note_resizes(pattern, tensors, observation);
    return observation;
  } catch (const std::exception&) {
    return std::nullopt;  // the real data will tell
  }
}

Stack run_now(const Arguments& arguments, Observation& observation) {
  const Operator& op = arguments.op;
  TORCH_CHECK_NOT_IMPLEMENTED(!op.returns_views, op.name,
                              " returns a view, and has no kernel for the xla device");
  const Pattern pattern(arguments);
  const auto is_written = [&](size_t index) {
    return op.parameters[arguments.tensors[index].place.argument].is_written;
  };
  const auto storage_of = [&](size_t index) {
    return locate(*arguments.tensors[index].tensor,
                  pattern.holes()[index].geometry.footprint().bytes)
        .storage;
  };
  const Busy busy;
  const PlainDispatch plain;

  // A buffer never changes, so the kernel writes to a copy.
  std::unordered_map<Storage*, c10::Storage> copies;
  for (size_t index = 0; index < arguments.tensors.size(); ++index) {
    if (!is_written(index)) continue;
    flush();  // a write waits for the checks before it
    Storage* const storage = storage_of(index);
    if (storage == nullptr || copies.contains(storage)) continue;
    copies.emplace(storage, bytes_of(host_storage(*storage)).clone().storage());
  }
  std::vector<at::Tensor> tensors;
  for (size_t index = 0; index < arguments.tensors.size(); ++index) {
    const at::Tensor& tensor = *arguments.tensors[index].tensor;
    const auto copy = copies.find(storage_of(index));
    tensors.push_back(copy != copies.end() ? host_view(tensor, copy->second)
                      : tensor.numel() > 0 ? host_view(tensor)
                                           : stand_in(Geometry::of(tensor), false));
  }

  Stack returned =
      pattern.call(tensors, arguments.scalars, op.has_generator ? draw_key(arguments.values) : 0);
  observation = observe(op, returned);
  note_resizes(pattern, tensors, observation);
  for (const auto& [storage, copy] : copies) upload(bytes_of(copy), *storage);
  for (const auto& [index, geometry] : observation.resizes) {
    const at::Tensor& tensor = *arguments.tensors[index].tensor;
    resize_to(tensor, geometry.sizes, at::IntArrayRef(geometry.strides));
    tensor.copy_(tensors[index]);
  }

  for (size_t index = 0; index < returned.size(); ++index) {
    c10::IValue& value = returned[index];
    const Return::Kind kind = observation.returns[index].kind;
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
