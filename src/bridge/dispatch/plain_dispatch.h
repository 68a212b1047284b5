#pragma once

#include <ATen/PythonTorchFunctionTLS.h>
#include <c10/core/GradMode.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

namespace quickmatch::bridge {

// Turns off autograd, autocast, torch.func transforms and all modes for its scope. A flush may
// happen inside any of them, and a fallback must see none.
class PlainDispatch {
 public:
  PlainDispatch() { TorchFunction::set_disabled_state(at::impl::ALL_DISABLED); }
  ~PlainDispatch() { TorchFunction::set_disabled_state(torch_function_); }
  PlainDispatch(const PlainDispatch&) = delete;
  PlainDispatch& operator=(const PlainDispatch&) = delete;

 private:
  using TorchFunction = at::impl::PythonTorchFunctionTLS;

  at::impl::TorchFunctionDisabledState torch_function_ = TorchFunction::get_disabled_state();
  c10::NoGradGuard no_grad_;
  c10::impl::ForceDispatchKeyGuard keys_{
      c10::DispatchKeySet(c10::DispatchKey::BackendSelect),
      c10::default_excluded_set | c10::autograd_dispatch_keyset_with_ADInplaceOrView};
};

}  // namespace quickmatch::bridge
