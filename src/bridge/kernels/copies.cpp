// The operators that make, view, resize and copy storages, and so cannot be library calls.
#include <ATen/EmptyTensor.h>
#include <ATen/ExpandUtils.h>
#include <ATen/native/Resize.h>
#include <ATen/ops/_local_scalar_dense_native.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/_to_copy_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_like_native.h>
#include <ATen/ops/empty_strided.h>
#include <ATen/ops/is_set_to_native.h>
#include <ATen/ops/set_native.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_as_complex_native.h>
#include <ATen/ops/view_as_real_native.h>
#include <ATen/ops/view_native.h>
#include <ATen/ops/zeros.h>
#include <sys/sysinfo.h>

#include "backend/metrics.h"
#include "bridge/device/backend_selection.h"
#include "bridge/device/host_allocator.h"
#include "bridge/device/kernel_library.h"
#include "bridge/device/process.h"
#include "bridge/device/tensors.h"
#include "bridge/dispatch/analysis.h"
#include "bridge/dispatch/record_call.h"
#include "bridge/registration.h"
#include "lazy/deferred_product.h"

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

// Memory is only taken when a graph runs, but what can never be had is refused at the call.
Tensor within_memory(at::TensorBase tensor) {
  static const size_t most_bytes = [] {
    struct sysinfo system{};
    return sysinfo(&system) == 0 ? (system.totalram + system.totalswap) * system.mem_unit
                                 : SIZE_MAX;
  }();
  const size_t bytes = tensor.storage().nbytes();
  TORCH_CHECK_WITH(OutOfMemoryError, bytes <= most_bytes || is_running_meta_function(),
                   "xla out of memory: tried to allocate ", bytes, " bytes, and this machine has ",
                   most_bytes);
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

// Zeros cost nothing here anyway, and PyTorch's kind has no storage.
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

const Tensor& as_strided_in_place(const Tensor& self, IntArrayRef sizes, IntArrayRef strides,
                                  optional<int64_t> offset) {
  at::native::setStrided(self, sizes, strides, offset.value_or(self.storage_offset()));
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

bool is_plain(const Tensor& tensor) {
  return !tensor.is_conj() && !tensor.is_neg() && !tensor._is_zerotensor();
}

// The storage of `tensor` and its place there, if it is a small part of a large one.
std::optional<std::pair<Storage*, Part>> as_small_part(const Tensor& tensor) {
  const auto storage_bytes = static_cast<int64_t>(tensor.storage().nbytes());
  if (!is_small_part(static_cast<int64_t>(tensor.nbytes()), storage_bytes)) return std::nullopt;
  Footprint footprint = Geometry::of(tensor).footprint();
  const auto [storage, offset] = locate(tensor, footprint.bytes);
  return std::pair(storage, Part{std::move(footprint), offset});
}

Tensor as_strided(const Tensor& self, IntArrayRef sizes, IntArrayRef strides,
                  optional<int64_t> offset) {
  Tensor view = at::native::as_strided_tensorimpl(self, sizes, strides, offset);
  if (const auto small = as_small_part(view)) note_view(*small->first, small->second);
  return view;
}

// As host_view, but from a device with memory of its own it fetches only the tensor's bytes.
Tensor values_on_host(const Tensor& tensor) {
  if (tensor.numel() == 0 || !runs_on_plugin()) return host_view(tensor);
  const Geometry geometry = Geometry::of(tensor);
  const auto [storage, offset] = locate(tensor, span_bytes(geometry));
  const BufferRef buffer = contents(*storage);
  if (!buffer) return host_view(tensor);
  Tensor values = at::empty_strided(tensor.sizes(), tensor.strides(), tensor.scalar_type());
  download(*buffer, offset, span_bytes(geometry), values.mutable_data_ptr());
  copy_lazy_bits(tensor, values);
  return values;
}

// The same, but it leaves a remainder pending if it can.
Tensor read_on_host(const Tensor& tensor) {
  const auto small = as_small_part(tensor);
  const bool is_apart = small && run_up_to_remainder(*small->first, small->second);
  return values_on_host(is_apart ? tensor.clone() : tensor);
}

// The storage of `tensor`, if that is blank and `tensor` is all of it.
Storage* blank_storage(const Tensor& tensor) {
  if (tensor.numel() == 0 || !tensor.is_non_overlapping_and_dense() || !is_plain(tensor)) {
    return nullptr;
  }
  const auto bytes = static_cast<int64_t>(tensor.nbytes());
  Storage* const storage = locate(tensor, bytes).storage;
  return storage->bytes == bytes && is_blank(*storage) ? storage : nullptr;
}

void upload_into(const Tensor& self, Storage& storage, const Tensor& source) {
  const bool is_ready = source.is_cpu() && is_plain(source) && source.dtype() == self.dtype() &&
                        source.sizes() == self.sizes() && source.strides() == self.strides();
  if (is_ready) return upload(source, storage);
  upload(at::empty_strided(self.sizes(), self.strides(), self.scalar_type()).copy_(source),
         storage);
}

Tensor& copy(Tensor& self, const Tensor& source, bool /*non_blocking*/) {
  static const Operator& op =
      operator_for(c10::Dispatcher::singleton().findSchemaOrThrow("aten::copy_", ""));
  if (!self.is_xla()) {
    const Busy busy;
    const Tensor view = read_on_host(source);
    const Timed timed("TransferFromDeviceTime");
    return self.copy_(view);
  }
  if (source.is_xla()) {
    const bool is_same = at::native::is_set_to(self, source) && self.dtype() == source.dtype() &&
                         self.is_conj() == source.is_conj() && self.is_neg() == source.is_neg();
    if (!is_same) record_unboxed(op, self, source, false);
  } else if (Storage* const storage = blank_storage(self)) {
    upload_into(self, *storage, source);
  } else if (source.dim() == 0 && source.is_cpu() && !source.is_complex()) {
    record_unboxed(op, self, source, false);
  } else {
    const Tensor staged = at::empty(source.sizes(), source.options().device(device()));
    if (Storage* const blank = blank_storage(staged)) upload_into(staged, *blank, source);
    record_unboxed(op, self, staged, false);
  }
  return self;
}

bool preserves_strides(optional<at::Layout> layout, optional<at::MemoryFormat> format) {
  return layout.value_or(at::kStrided) == at::kStrided &&
         format.value_or(at::MemoryFormat::Preserve) == at::MemoryFormat::Preserve;
}

// On this device, PyTorch's own forgets the order of a tensor's strides unless they are dense.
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

// So does this, even if they are.
Tensor to_copy(const Tensor& self, optional<at::ScalarType> type, optional<at::Layout> layout,
               optional<at::Device> place, optional<bool> pin_memory, bool non_blocking,
               optional<at::MemoryFormat> format) {
  if (!preserves_strides(layout, format) || pin_memory.value_or(false)) {
    return at::native::_to_copy(self, type, layout, place, pin_memory, non_blocking, format);
  }
  const Geometry dense = Geometry::dense_like(self);
  const at::ScalarType result_type = type.value_or(self.scalar_type());
  const at::Device result_device = place.value_or(self.device());
  Tensor result =
      result_device.is_cpu() && !c10::isQIntType(result_type)
          ? Tensor(at::detail::empty_strided_generic(
                IntArrayRef(dense.sizes), IntArrayRef(dense.strides), caching_host_allocator(),
                c10::DispatchKeySet(DispatchKey::CPU), result_type))
          : at::empty_strided(dense.sizes, dense.strides,
                              at::dtype(result_type).device(result_device));
  return result.copy_(self);
}

at::Scalar item(const Tensor& self) {
  const Busy busy;
  const Tensor view = read_on_host(self);
  const Timed timed("TransferFromDeviceTime");
  return at::native::_local_scalar_dense_cpu(view);
}

Tensor lazy_clone(const Tensor& self) { return self.clone(); }

// This lets Module.to keep each Parameter, and so its ties and its place in an optimizer.
bool has_compatible_type(const Tensor& self, const Tensor& from) {
  const auto is_ordinary = [](const Tensor& tensor) {
    return tensor.key_set().has(DispatchKey::Dense) && (tensor.is_xla() || tensor.is_cpu());
  };
  return (is_ordinary(self) && is_ordinary(from)) ||
         self.unsafeGetTensorImpl()->has_compatible_shallow_copy_type(from.key_set());
}

}  // namespace

void register_storage_kernels() {
  namespace native = at::native;
  torch::Library& xla = kernels_for(DispatchKey::XLA);
  xla.impl("empty.memory_format", TORCH_FN(empty));
  xla.impl("empty_strided", TORCH_FN(empty_strided));
  xla.impl("empty_like", TORCH_FN(empty_like));
  xla.impl("_efficientzerotensor", TORCH_FN(efficient_zeros));
  xla.impl("resize_", TORCH_FN(resize));
  xla.impl("as_strided_", TORCH_FN(as_strided_in_place));
  xla.impl("set_", TORCH_FN(set_empty));
  xla.impl("set_.source_Storage_storage_offset", TORCH_FN(set_strided));
  xla.impl("set_.source_Storage", static_cast<Tensor& (*)(Tensor&, at::Storage)>(native::set_));
  xla.impl("set_.source_Tensor", TORCH_FN(native::set_tensor_));
  xla.impl("is_set_to", TORCH_FN(native::is_set_to));
  xla.impl("as_strided", TORCH_FN(as_strided));
  xla.impl("view", TORCH_FN(native::view));
  xla.impl("_reshape_alias", TORCH_FN(native::_reshape_alias));
  xla.impl("unfold", TORCH_FN(native::unfold));
  xla.impl("view_as_real", TORCH_FN(native::view_as_real));
  xla.impl("view_as_complex", TORCH_FN(native::view_as_complex));
  xla.impl("copy_", TORCH_FN(copy));
  xla.impl("_to_copy", TORCH_FN(to_copy));
  xla.impl("_local_scalar_dense", TORCH_FN(item));
  xla.impl("_lazy_clone", TORCH_FN(lazy_clone));
  xla.impl("_has_compatible_shallow_copy_type", TORCH_FN(has_compatible_type));
  kernels_for(DispatchKey::AutogradXLA)
      .impl("_has_compatible_shallow_copy_type", TORCH_FN(has_compatible_type));
}

}  // namespace quickmatch::bridge
