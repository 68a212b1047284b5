// Kernels for views. They are ATen's own, change only metadata, and record nothing.
#include <ATen/native/Resize.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_as_complex_native.h>
#include <ATen/ops/view_as_real_native.h>
#include <ATen/ops/view_native.h>

#include "bridge/device/kernel_library.h"
#include "bridge/device/tensors.h"
#include "bridge/registration.h"

namespace quickmatch::bridge {
namespace {

using at::IntArrayRef;
using at::Tensor;
using c10::DispatchKey;
using std::optional;

Tensor as_strided(const Tensor& self, IntArrayRef sizes, IntArrayRef strides,
                  optional<int64_t> offset) {
  Tensor view = at::native::as_strided_tensorimpl(self, sizes, strides, offset);
  if (const auto small = as_small_part(view)) lazy::note_view(*small->first, small->second);
  return view;
}

const Tensor& as_strided_in_place(const Tensor& self, IntArrayRef sizes, IntArrayRef strides,
                                  optional<int64_t> offset) {
  at::native::setStrided(self, sizes, strides, offset.value_or(self.storage_offset()));
  return self;  // NOLINT(bugprone-return-const-ref-from-parameter): as ATen declares it
}

// This lets Module.to keep each Parameter, and so its ties and its place in an optimizer.
bool has_compatible_type(const Tensor& self, const Tensor& from) {
  const auto is_ordinary = [](const Tensor& tensor) {
    return tensor.key_set().has(DispatchKey::Dense) && (tensor.is_xla() || tensor.is_cpu());
  };
  const auto is_sparse = [](const Tensor& tensor) {
    return tensor.is_sparse() && (tensor.is_xla() || tensor.is_cpu());
  };
  return (is_ordinary(self) && is_ordinary(from)) || (is_sparse(self) && is_sparse(from)) ||
         self.unsafeGetTensorImpl()->has_compatible_shallow_copy_type(from.key_set());
}

}  // namespace

void register_view_kernels() {
  namespace native = at::native;
  torch::Library& xla = kernels_for(DispatchKey::XLA);
  xla.impl("as_strided_", TORCH_FN(as_strided_in_place));
  xla.impl("as_strided", TORCH_FN(as_strided));
  xla.impl("view", TORCH_FN(native::view));
  xla.impl("_reshape_alias", TORCH_FN(native::_reshape_alias));
  xla.impl("unfold", TORCH_FN(native::unfold));
  xla.impl("view_as_real", TORCH_FN(native::view_as_real));
  xla.impl("view_as_complex", TORCH_FN(native::view_as_complex));
  xla.impl("_has_compatible_shallow_copy_type", TORCH_FN(has_compatible_type));
  kernels_for(DispatchKey::AutogradXLA)
      .impl("_has_compatible_shallow_copy_type", TORCH_FN(has_compatible_type));
}

}  // namespace quickmatch::bridge
