// Tells PyTorch that the device exists, and what it does not support.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/detail/XLAHooksInterface.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include "bridge/device/generator.h"
#include "bridge/device/kernel_library.h"
#include "bridge/device/tensors.h"
#include "bridge/registration.h"

namespace quickmatch::bridge {
namespace {

using c10::DispatchKey;

// One device with one stream, on which nothing is ever in flight.
class DeviceGuard final : public c10::impl::DeviceGuardImplInterface {
 public:
  c10::DeviceType type() const override { return c10::kXLA; }
  c10::Device getDevice() const override { return device(); }
  c10::Device exchangeDevice(c10::Device /*device*/) const override { return device(); }
  void setDevice(c10::Device /*device*/) const override {}
  void uncheckedSetDevice(c10::Device /*device*/) const noexcept override {}
  c10::Stream getStream(c10::Device /*device*/) const override { return stream(); }
  c10::Stream getDefaultStream(c10::Device /*device*/) const override { return stream(); }
  c10::Stream exchangeStream(c10::Stream /*stream*/) const override { return stream(); }
  void synchronizeDevice(c10::DeviceIndex /*index*/) const override { lazy::flush(); }

  // Autograd starts a thread for each device counted here, and from then on refuses to run in a
  // forked child. Our backward passes record on the caller's thread, so we ask for none.
  c10::DeviceIndex deviceCount() const noexcept override { return 0; }

 private:
  static c10::Stream stream() { return c10::Stream(c10::Stream::DEFAULT, device()); }
};

class Hooks final : public at::XLAHooksInterface {
 public:
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasXLA() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex /*index*/) const override { return true; }
  std::string showConfig() const override { return "  - xla device: Quickmatch\n"; }
  c10::DeviceIndex deviceCount() const override { return 1; }
  c10::DeviceIndex getCurrentDevice() const override { return 0; }
  c10::Device getDeviceFromPtr(void* /*data*/) const override { return device(); }
  const at::Generator& getDefaultGenerator(c10::DeviceIndex /*index*/) const override {
    return at::detail::getDefaultCPUGenerator();
  }
  at::Generator getNewGenerator(c10::DeviceIndex /*index*/) const override {
    return new_generator();
  }
};

void refuse(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* /*stack*/) {
  const char* const kind = keys.has(DispatchKey::Quantized) ? "quantized" : "nested";
  TORCH_CHECK_NOT_IMPLEMENTED(false, op.operator_name(), ": the xla device does not support ", kind,
                              " tensors");
}

}  // namespace

void register_device(bool replaces_stub) {
  TORCH_CHECK(replaces_stub || !c10::impl::hasDeviceGuardImpl(c10::kXLA),
              "another package, such as PyTorch/XLA, already provides the xla device");
  c10::impl::registerDeviceGuard(c10::kXLA, new DeviceGuard);
  c10::SetAllocator(c10::kXLA, device_allocator());
  // PyTorch asks for the hooks by this name.
  at::XLAHooksRegistry()->Register("torch_xla::detail::XLAHooks",
                                   [](auto...) { return std::make_unique<Hooks>(); });
  for (const DispatchKey key : {DispatchKey::QuantizedXLA, DispatchKey::NestedTensorXLA}) {
    kernels_for(key, "_").fallback(torch::CppFunction::makeFromBoxedFunction<refuse>());
    kernels_for(key).impl("_to_copy", torch::CppFunction::makeFromBoxedFunction<refuse>());
  }
  for (const char* name : {"_nested_tensor_from_tensor_list", "_nested_view_from_buffer"}) {
    kernels_for(DispatchKey::XLA).impl(name, torch::CppFunction::makeFromBoxedFunction<refuse>());
  }
}

}  // namespace quickmatch::bridge
