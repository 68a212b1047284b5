// Kernels that copy: on the device, to it and from it.
#include <ATen/Dispatch_v2.h>
#include <ATen/EmptyTensor.h>
#include <ATen/ops/_to_copy_native.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_strided.h>
#include <ATen/ops/is_set_to_native.h>
#include <c10/util/Load.h>

#include <array>
#include <cstring>

#include "backend/metrics.h"
#include "bridge/device/backend_selection.h"
#include "bridge/device/host_allocator.h"
#include "bridge/device/kernel_library.h"
#include "bridge/device/transfers.h"
#include "bridge/dispatch/record_call.h"
#include "bridge/kernels/preserves_strides.h"
#include "bridge/registration.h"

namespace quickmatch::bridge {
namespace {

using at::IntArrayRef;
using at::Tensor;
using c10::DispatchKey;
using std::optional;

bool is_plain(const Tensor& tensor) {
  return !tensor.is_conj() && !tensor.is_neg() && !tensor._is_zerotensor();
}

// Like host_view, but from a device with its own memory it downloads only the tensor's bytes.
Tensor values_on_host(const Tensor& tensor) {
  if (tensor.numel() == 0 || !runs_on_plugin()) return host_view(tensor);
  const Geometry geometry = Geometry::of(tensor);
  const auto [storage, offset] = locate(tensor, span_bytes(geometry));
  const BufferRef buffer = lazy::contents(*storage);
  if (!buffer) return host_view(tensor);
  Tensor values = at::empty_strided(tensor.sizes(), tensor.strides(), tensor.scalar_type());
  download(*buffer, offset, span_bytes(geometry), values.mutable_data_ptr());
  copy_lazy_bits(tensor, values);
  return values;
}

// `tensor`, or a copy of it if that leaves the remainder of a deferred product pending.
c10::MaybeOwned<Tensor> apart_from_remainder(const Tensor& tensor) {
  const auto small = as_small_part(tensor);
  const bool is_apart = small && lazy::run_up_to_remainder(*small->first, small->second);
  return is_apart ? c10::MaybeOwned<Tensor>::owned(tensor.clone())
                  : c10::MaybeOwned<Tensor>::borrowed(tensor);
}

// The storage of `tensor`, if that is blank and `tensor` is all of it.
lazy::Storage* blank_storage(const Tensor& tensor) {
  if (tensor.numel() == 0 || !tensor.is_non_overlapping_and_dense() || !is_plain(tensor)) {
    return nullptr;
  }
  const auto bytes = static_cast<int64_t>(tensor.nbytes());
  lazy::Storage* const storage = locate(tensor, bytes).storage;
  return storage->bytes == bytes && lazy::is_blank(*storage) ? storage : nullptr;
}

void upload_into(const Tensor& self, lazy::Storage& storage, const Tensor& source) {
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
    const lazy::BlockingScope blocking;
    const Tensor view = values_on_host(*apart_from_remainder(source));
    const Timed timed("TransferFromDeviceTime", Activity::Copies);
    return self.copy_(view);
  }
  if (source.is_xla()) {
    const bool is_same = at::native::is_set_to(self, source) && self.dtype() == source.dtype() &&
                         self.is_conj() == source.is_conj() && self.is_neg() == source.is_neg();
    if (!is_same) record_unboxed(op, self, source, false);
  } else if (lazy::Storage* const storage = blank_storage(self)) {
    upload_into(self, *storage, source);
  } else if (source.dim() == 0 && source.is_cpu() && !source.is_complex()) {
    record_unboxed(op, self, source, false);
  } else {
    const Tensor staged = at::empty(source.sizes(), source.options().device(device()));
    if (lazy::Storage* const blank = blank_storage(staged)) upload_into(staged, *blank, source);
    record_unboxed(op, self, staged, false);
  }
  return self;
}

// On this device, PyTorch's own _to_copy makes every result contiguous.
Tensor to_copy(const Tensor& self, optional<at::ScalarType> type, optional<at::Layout> layout,
               optional<at::Device> place, optional<bool> pin_memory, bool non_blocking,
               optional<at::MemoryFormat> format) {
  if (!preserves_strides(layout, format) || pin_memory.value_or(false)) {
    return at::native::_to_copy(self, type, layout, place, pin_memory, non_blocking, format);
  }
  const Geometry dense = Geometry::dense_like(self);
  const at::ScalarType result_type = type.value_or(self.scalar_type());
  const at::Device result_device = place.value_or(self.device());
  if (self.is_cpu() && result_device.is_xla() &&
      result_device.index() <= 0) {  // the usual upload, with less dispatch
    const int64_t bytes = span_bytes(dense);
    if (result_type == self.scalar_type() && bytes > 0 && !self.is_quantized()) {
      Tensor result = blank_tensor(dense, bytes);
      upload_into(result, *locate(result, bytes).storage, self);
      return result;
    }
  }
  Tensor result =
      result_device.is_cpu() && !c10::isQIntType(result_type)
          ? Tensor(at::detail::empty_strided_generic(
                IntArrayRef(dense.sizes), IntArrayRef(dense.strides), caching_host_allocator(),
                c10::DispatchKeySet(DispatchKey::CPU), result_type))
          : at::empty_strided(dense.sizes, dense.strides,
                              at::dtype(result_type).device(result_device));
  return result.copy_(self);
}

// A CPU tensor for the one element would cost more than all the rest of the read.
at::Scalar item(const Tensor& given) {
  TORCH_CHECK(given.numel() > 0, "_local_scalar_dense: Empty tensor not supported");
  const c10::MaybeOwned<Tensor> self = apart_from_remainder(given);
  const int64_t bytes = self->element_size();
  const auto [storage, offset] = locate(*self, bytes);
  const BufferRef buffer = lazy::contents(*storage);
  const Timed timed("TransferFromDeviceTime", Activity::Copies);
  alignas(c10::complex<double>) std::array<char, sizeof(c10::complex<double>)> element{};
  if (const HostMemory memory = buffer ? buffer->host_memory() : nullptr) {
    std::memcpy(element.data(), static_cast<const char*>(memory.get()) + offset, bytes);
  } else if (buffer) {
    download(*buffer, offset, bytes, element.data());
  }
  return AT_DISPATCH_V2(self->scalar_type(), "_local_scalar_dense_cpu",
                        AT_WRAP([&] { return at::Scalar(c10::load<scalar_t>(element.data())); }),
                        AT_EXPAND(AT_ALL_TYPES_AND_COMPLEX), AT_EXPAND(AT_BAREBONES_UNSIGNED_TYPES),
                        AT_EXPAND(AT_FLOAT8_TYPES), at::kComplexHalf, at::kBool, at::kHalf,
                        at::kBFloat16);
}

Tensor lazy_clone(const Tensor& self) { return self.clone(); }

}  // namespace

void register_copy_kernels() {
  torch::Library& xla = kernels_for(DispatchKey::XLA);
  xla.impl("copy_", TORCH_FN(copy));
  xla.impl("_to_copy", TORCH_FN(to_copy));
  xla.impl("_local_scalar_dense", TORCH_FN(item));
  xla.impl("_lazy_clone", TORCH_FN(lazy_clone));
}

}  // namespace quickmatch::bridge
