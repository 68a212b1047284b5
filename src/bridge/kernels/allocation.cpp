// Kernels that create, resize or replace the storage of a tensor.
#include <ATen/EmptyTensor.h>
#include <ATen/ExpandUtils.h>
#include <ATen/native/Resize.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_like_native.h>
#include <ATen/ops/empty_strided.h>
#include <ATen/ops/is_set_to_native.h>
#include <ATen/ops/set_native.h>
#include <ATen/ops/zeros.h>
#include <sys/sysinfo.h>

#include "bridge/device/kernel_library.h"
#include "bridge/device/tensors.h"
#include "bridge/dispatch/analysis.h"
#include "bridge/kernels/preserves_strides.h"
#include "bridge/registration.h"

namespace quickmatch::bridge {
namespace {

using at::IntArrayRef;
using at::Tensor;
using c10::DispatchKey;
using std::optional;

void check_options(optional<at::Device> place, optional<bool> pin_memory) {
  TORCH_CHECK(!place || place->index() <= 0, "there is no device ", *place, ", only ", device());
  TORCH_CHECK(!pin_memory.value_or(false), "Only dense CPU tensors can be pinned");
}

// Memory is allocated only when a graph runs, but a size that can never fit fails here, as in
// eager.
Tensor within_memory(at::TensorBase tensor) {
  static const size_t max_bytes = [] {
    struct sysinfo system{};
    return sysinfo(&system) == 0 ? (system.totalram + system.totalswap) * system.mem_unit
                                 : SIZE_MAX;
  }();
  const size_t bytes = tensor.storage().nbytes();
  TORCH_CHECK_WITH(OutOfMemoryError, bytes <= max_bytes || is_running_meta_function(),
                   "xla out of memory: tried to allocate ", bytes, " bytes, and this machine has ",
                   max_bytes);
  return tensor;
}

Tensor empty(IntArrayRef sizes, optional<at::ScalarType> type, optional<at::Layout> /*layout*/,
             optional<at::Device> place, optional<bool> pin_memory,
             optional<at::MemoryFormat> format) {
  check_options(place, pin_memory);
  return within_memory(at::detail::empty_generic(sizes, device_allocator(),
                                                 c10::DispatchKeySet(DispatchKey::XLA),
                                                 c10::dtype_or_default(type), format));
}

Tensor empty_strided(IntArrayRef sizes, IntArrayRef strides, optional<at::ScalarType> type,
                     optional<at::Layout> /*layout*/, optional<at::Device> place,
                     optional<bool> pin_memory) {
  check_options(place, pin_memory);
  return within_memory(at::detail::empty_strided_generic(sizes, strides, device_allocator(),
                                                         c10::DispatchKeySet(DispatchKey::XLA),
                                                         c10::dtype_or_default(type)));
}

// Ordinary zeros cost nothing on this device, and PyTorch's ZeroTensor has no storage.
Tensor efficient_zeros(IntArrayRef sizes, optional<at::ScalarType> type,
                       optional<at::Layout> layout, optional<at::Device> place,
                       optional<bool> pin_memory) {
  return at::zeros(sizes, type, layout, place, pin_memory);
}

const Tensor& resize(const Tensor& self, IntArrayRef sizes, optional<at::MemoryFormat> format) {
  TORCH_CHECK(format != at::MemoryFormat::Preserve, "Unsupported memory format", *format);
  resize_to(self, sizes, std::nullopt);
  if (format) self.unsafeGetTensorImpl()->empty_tensor_restride(*format);
  return self;  // NOLINT(bugprone-return-const-ref-from-parameter): as ATen declares it
}

Tensor& set_strided(Tensor& self, at::Storage storage, int64_t offset, IntArrayRef sizes,
                    IntArrayRef strides) {
  at::native::checkSetStorage(self, std::move(storage), offset, sizes, strides);
  self.unsafeGetTensorImpl()->set_storage_offset(offset);
  const bool has_strides = strides.data() != nullptr && strides.size() == sizes.size();
  resize_to(self, sizes, has_strides ? at::OptionalIntArrayRef(strides) : std::nullopt);
  return self;
}

Tensor& set_empty(Tensor& self) {
  return set_strided(self, at::empty({0}, self.options()).storage(), 0, {0}, {1});
}

// On this device, PyTorch's own empty_like forgets the order of strides that are not dense.
Tensor empty_like(const Tensor& self, optional<at::ScalarType> type, optional<at::Layout> layout,
                  optional<at::Device> place, optional<bool> pin_memory,
                  optional<at::MemoryFormat> format) {
  if (!preserves_strides(layout, format) || self.is_non_overlapping_and_dense()) {
    return at::native::empty_like(self, type, layout, place, pin_memory, format);
  }
  return at::empty_strided(self.sizes(), at::infer_dense_strides(self.sizes(), self.strides()),
                           type.value_or(self.scalar_type()), layout, place.value_or(self.device()),
                           pin_memory);
}

}  // namespace

void register_allocation_kernels() {
  namespace native = at::native;
  torch::Library& xla = kernels_for(DispatchKey::XLA);
  xla.impl("empty.memory_format", TORCH_FN(empty));
  xla.impl("empty_strided", TORCH_FN(empty_strided));
  xla.impl("empty_like", TORCH_FN(empty_like));
  xla.impl("_efficientzerotensor", TORCH_FN(efficient_zeros));
  xla.impl("resize_", TORCH_FN(resize));
  xla.impl("set_", TORCH_FN(set_empty));
  xla.impl("set_.source_Storage_storage_offset", TORCH_FN(set_strided));
  xla.impl("set_.source_Storage", static_cast<Tensor& (*)(Tensor&, at::Storage)>(native::set_));
  xla.impl("set_.source_Tensor", TORCH_FN(native::set_tensor_));
  xla.impl("is_set_to", TORCH_FN(native::is_set_to));
}

}  // namespace quickmatch::bridge
