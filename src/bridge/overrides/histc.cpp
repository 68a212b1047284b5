// The CPU's histc takes only floats. On other devices, callers expect it to take integers too, as
// CUDA's does.
#include "bridge/device/kernel_library.h"
#include "bridge/dispatch/record_call.h"
#include "bridge/registration.h"

namespace quickmatch::bridge {
namespace {

using at::Tensor;

Tensor histogram(const Tensor& self, int64_t bins, const at::Scalar& min, const at::Scalar& max) {
  static const Operator& op =
      operator_for(c10::Dispatcher::singleton().findSchemaOrThrow("aten::histc", ""));
  const bool is_integer = at::isIntegralType(self.scalar_type(), /*includeBool=*/false);
  const Results counts =
      record_unboxed(op, is_integer ? self.to(at::kDouble) : self, bins, min, max);
  return counts.front().toTensor().to(self.scalar_type());
}

}  // namespace

void register_histc() { kernels_for(c10::DispatchKey::XLA).impl("histc", TORCH_FN(histogram)); }

}  // namespace quickmatch::bridge
