// quickmatch_autoload._stub: stands in for the device until a program first uses it, and then
// imports Quickmatch. Every `import torch` loads this module, so it holds nothing else.
#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <pybind11/pybind11.h>
#include <torch/library.h>

#include <memory>

namespace {

// `tensor.to("xla")` asks this for the device's index before it calls any kernel.
class Guard final : public c10::impl::NoOpDeviceGuardImpl<c10::kXLA> {
 public:
  c10::Device getDevice() const override { return {c10::kXLA, 0}; }
  c10::DeviceIndex deviceCount() const noexcept override { return 0; }  // autograd needs no thread
};

std::unique_ptr<torch::Library>& catch_all() {
  static auto* const library = new std::unique_ptr<torch::Library>;
  return *library;
}

void import_and_retry(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                      torch::jit::Stack* stack) {
  {
    const pybind11::gil_scoped_acquire locked;
    pybind11::module_::import("quickmatch");
    TORCH_CHECK(!catch_all(), "the xla device was used while Quickmatch was being imported");
  }
  op.redispatchBoxed(keys, stack);
}

}  // namespace

PYBIND11_MODULE(_stub, module) {
  const bool is_vacant = !c10::impl::hasDeviceGuardImpl(c10::kXLA);
  module.attr("stands_in") = is_vacant;
  module.def("withdraw", [] { catch_all().reset(); });
  if (!is_vacant) return;
  c10::impl::registerDeviceGuard(c10::kXLA, new Guard);
  catch_all() = std::make_unique<torch::Library>(torch::Library::IMPL, "_", c10::DispatchKey::XLA,
                                                 "quickmatch_autoload", 0);
  catch_all()->fallback(torch::CppFunction::makeFromBoxedFunction<import_and_retry>());
}
