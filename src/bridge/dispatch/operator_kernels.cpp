// Registers record_call as the kernel of every operator that has no other kernel on the device.
#include <map>

#include "bridge/device/kernel_library.h"
#include "bridge/dispatch/record_call.h"
#include "bridge/registration.h"

namespace quickmatch::bridge {
namespace {

using c10::DispatchKey;
using c10::OperatorHandle;
using torch::CppFunction;
using torch::jit::Stack;

// Builds its Operator on first use, to keep the import quick.
class LazyOperator {
 public:
  explicit LazyOperator(OperatorHandle handle) : handle_(std::move(handle)) {}
  LazyOperator(const LazyOperator& other) : handle_(other.handle_) {}
  LazyOperator& operator=(const LazyOperator&) = delete;

  const Operator& get() const {
    const Operator* op = op_.load(std::memory_order_acquire);
    if (op == nullptr) op_ = op = &operator_for(handle_);
    return *op;
  }

 private:
  OperatorHandle handle_;
  mutable std::atomic<const Operator*> op_ = nullptr;
};

void record_boxed(const Operator& op, Stack& stack) {
  const c10::ArrayRef<c10::IValue> values = torch::jit::last(stack, op.parameters.size());
  Results results = record_call(op, values);
  for (size_t index = 0; index < results.size(); ++index) {
    if (const std::optional<int> argument = op.returned_arguments[index]) {
      results[index] = values[*argument];
    }
  }
  torch::jit::drop(stack, values.size());
  for (c10::IValue& result : results) stack.push_back(std::move(result));
}

class BoxedRecorder final : public c10::OperatorKernel {
 public:
  explicit BoxedRecorder(const OperatorHandle& handle) : op_(handle) {}

  void operator()(const OperatorHandle& /*handle*/, c10::DispatchKeySet /*keys*/, Stack* stack) {
    record_boxed(op_.get(), *stack);
  }

 private:
  LazyOperator op_;
};

template <typename... Parameters>
CppFunction functional(const OperatorHandle& handle) {
  return CppFunction([op = LazyOperator(handle)](const Parameters&... values) {
    return std::move(record_unboxed(op.get(), values...).front()).toTensor();
  });
}

template <typename... Parameters>
CppFunction in_place(const OperatorHandle& handle) {
  return CppFunction(
      [op = LazyOperator(handle)](at::Tensor& self, const Parameters&... values) -> at::Tensor& {
        record_unboxed(op.get(), self, values...);
        return self;
      });
}

// A letter for each parameter and return: Tensor, written tensor, Scalar or anything else.
std::string spelling_of(const c10::FunctionSchema& schema) {
  const auto letter = [](const c10::Argument& each) {
    if (each.type()->kind() == c10::TypeKind::NumberType) return 'S';
    if (each.type()->kind() != c10::TypeKind::TensorType) return '?';
    return each.alias_info() == nullptr ? 'T' : each.alias_info()->isWrite() ? 'W' : '?';
  };
  std::string text;
  for (const c10::Argument& each : schema.arguments()) text += letter(each);
  text += '>';
  for (const c10::Argument& each : schema.returns()) text += letter(each);
  return text;
}

// Boxing is a measurable cost for the smallest operators, which share a few C++ signatures.
CppFunction recorder_for(const OperatorHandle& handle) {
  using T = at::Tensor;
  using S = at::Scalar;
  static const std::map<std::string, CppFunction (*)(const OperatorHandle&)> kUnboxed = {
      {"T>T", functional<T>},
      {"TT>T", functional<T, T>},
      {"TS>T", functional<T, S>},
      {"TTS>T", functional<T, T, S>},
      {"TTT>T", functional<T, T, T>},
      {"TTTSS>T", functional<T, T, T, S, S>},
      {"W>W", in_place<>},
      {"WT>W", in_place<T>},
      {"WS>W", in_place<S>},
      {"WTS>W", in_place<T, S>},
      {"WTTS>W", in_place<T, T, S>},
  };
  const auto found = kUnboxed.find(spelling_of(handle.schema()));
  if (found != kUnboxed.end()) return found->second(handle);
  return CppFunction::makeFromBoxedFunctor(std::make_unique<BoxedRecorder>(handle));
}

void fallback(const OperatorHandle& handle, Stack* stack) {
  record_boxed(operator_for(handle), *stack);
}

// PyTorch withholds these composites from the XLA key, which it assumes has no views or mutation.
constexpr DispatchKey kAliasingComposite = DispatchKey::CompositeExplicitAutogradNonFunctional;

void run_aliasing_composite(const c10::OperatorHandle& handle, Stack* stack) {
  handle.callBoxedForDispatchKey(kAliasingComposite, *stack);
}

}  // namespace

void register_operator_kernels() {
  kernels_for(DispatchKey::XLA, "_").fallback(CppFunction::makeFromBoxedFunction<fallback>());
  torch::Library& aten = kernels_for(DispatchKey::XLA);

  // The dispatcher prefers a composite kernel to our catch-all, even where the CPU has a better
  // kernel.
  for (const c10::OperatorName& name : c10::Dispatcher::singleton().getAllOpNames()) {
    if (!name.name.starts_with("aten::")) continue;
    const auto handle = c10::Dispatcher::singleton().findSchema(name);
    if (!handle || handle->hasKernelForDispatchKey(DispatchKey::XLA)) continue;
    if (handle->hasKernelForDispatchKey(DispatchKey::CPU) ||
        lowered_operators().contains(*handle) || has_quirk(Quirk::BypassComposite, *handle)) {
      aten.impl(c10::toString(name).c_str(), recorder_for(*handle));
    } else if (handle->hasKernelForDispatchKey(kAliasingComposite)) {
      aten.impl(c10::toString(name).c_str(),
                CppFunction::makeFromBoxedFunction<run_aliasing_composite>());
    }
  }
}

}  // namespace quickmatch::bridge
