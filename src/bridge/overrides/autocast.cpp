// Autocast, with the lists of operators that PyTorch uses for CUDA.
#include <ATen/autocast_mode.h>

#include "bridge/device/kernel_library.h"
#include "bridge/registration.h"

namespace quickmatch::bridge {
namespace {

enum class Policy : uint8_t { Narrow, Float, Widest };

// One boxed kernel serves all: PyTorch's templates would take a minute to compile.
template <Policy kPolicy>
void cast_and_call(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::DispatchKey::AutocastXLA);
  const std::span arguments = std::span(*stack).last(op.schema().arguments().size());
  at::ScalarType type =
      kPolicy == Policy::Float ? at::kFloat : at::autocast::get_autocast_dtype(c10::kXLA);
  if constexpr (kPolicy == Policy::Widest) {
    for (const c10::IValue& value : arguments) {
      if (value.isTensor()) type = at::autocast::prioritize(type, value.toTensor(), c10::kXLA);
    }
  }
  for (c10::IValue& value : arguments) {
    if (value.isTensor()) {
      value = at::autocast::cached_cast(type, value.toTensor(), c10::kXLA);
    } else if (value.isTensorList()) {
      value = at::autocast::cached_cast(type, at::TensorList(value.toTensorVector()), c10::kXLA);
    }
  }
  op.callBoxed(stack);
}

// Each name is as the preprocessor spells it: "softmax, int".
template <Policy kPolicy>
void register_policy(torch::Library& library, std::initializer_list<std::string> names) {
  for (std::string name : names) {
    if (const size_t comma = name.find(", "); comma != std::string::npos)
      name.replace(comma, 2, ".");
    library.impl(name.c_str(), torch::CppFunction::makeFromBoxedFunction<cast_and_call<kPolicy>>());
  }
}

}  // namespace

void register_autocast() {
  kernels_for(c10::DispatchKey::AutocastXLA, "_").fallback(torch::CppFunction::makeFallthrough());
  torch::Library& library = kernels_for(c10::DispatchKey::AutocastXLA);
#define QUICKMATCH_NAME(...) #__VA_ARGS__,
  register_policy<Policy::Narrow>(library, {AT_FORALL_LOWER_PRECISION_FP(QUICKMATCH_NAME)});
  register_policy<Policy::Float>(library, {AT_FORALL_FP32(QUICKMATCH_NAME)});
  register_policy<Policy::Float>(library, {AT_FORALL_FP32_SET_OPT_DTYPE(QUICKMATCH_NAME)});
  register_policy<Policy::Float>(library, {"binary_cross_entropy"});
  register_policy<Policy::Widest>(library, {AT_FORALL_PROMOTE(QUICKMATCH_NAME)});
#undef QUICKMATCH_NAME
}

}  // namespace quickmatch::bridge
