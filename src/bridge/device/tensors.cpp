#include "bridge/device/tensors.h"

#include <ATen/EmptyTensor.h>
#include <ATen/ops/empty.h>

#include "bridge/device/backend_selection.h"
#include "lazy/storage_registry.h"

namespace quickmatch::bridge {
namespace {

// The state lives in the DataPtr's context, because PyTorch makes plain StorageImpls by itself.
class DeviceAllocator final : public c10::Allocator {
 public:
  c10::DataPtr allocate(size_t bytes) override {
    backend();  // a backend that cannot start fails here, before any call is recorded
    lazy::Storage* const storage = lazy::new_storage(static_cast<int64_t>(bytes)).release();
    void* const address = bytes > 0 ? reinterpret_cast<void*>(storage->token) : nullptr;
    return {address, storage, lazy::delete_storage, device()};
  }

  void copy_data(void* /*to*/, const void* /*from*/, size_t /*bytes*/) const override {
    TORCH_CHECK_NOT_IMPLEMENTED(false, "the xla device cannot copy memory by its address");
  }
};

// A slice of a storage, or a tensor made from a pointer, has only an address to find its storage
// by.
lazy::Location locate_storage(const c10::StorageImpl& impl) {
  const c10::DataPtr& pointer = impl.data_ptr();
  if (pointer.get_deleter() == lazy::delete_storage) [[likely]] {
    return {static_cast<lazy::Storage*>(pointer.get_context()), 0};
  }
  const auto address = reinterpret_cast<uintptr_t>(pointer.get());
  lazy::Storage* const storage = lazy::storage_at(address);
  TORCH_CHECK(storage != nullptr, "this tensor's memory does not belong to the xla device");
  return {storage, static_cast<int64_t>(address - storage->token)};
}

}  // namespace

c10::Allocator* device_allocator() {
  static auto* const allocator = new DeviceAllocator;
  return allocator;
}

void require_on_device(const at::Tensor& tensor, std::string_view operation) {
  TORCH_CHECK(tensor.is_xla(),
              "Expected all tensors to be on the same device, but found at least two devices, ",
              device(), " and ", tensor.device(), "! (in ", operation, ")");
}

at::Tensor tensor_on(c10::Storage storage, c10::DispatchKey key, const Geometry& geometry,
                     int64_t offset) {
  at::Tensor tensor = at::detail::make_tensor<c10::TensorImpl>(
      std::move(storage), c10::DispatchKeySet(key), c10::scalarTypeToTypeMeta(geometry.type));
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(at::IntArrayRef(geometry.sizes),
                                                      at::IntArrayRef(geometry.strides), offset);
  return tensor;
}

at::Tensor alias_of(const at::Tensor& base, const Geometry& geometry, int64_t offset) {
  const auto size = static_cast<int64_t>(c10::elementSize(geometry.type));
  TORCH_CHECK(offset % size == 0, "this tensor's storage is not aligned for ", geometry.type);
  const c10::DispatchKey key = base.is_xla() ? c10::DispatchKey::XLA : c10::DispatchKey::CPU;
  at::Tensor alias = tensor_on(base.storage(), key, geometry, offset / size);
  if (!alias.is_inference() && !base.is_inference()) {
    alias.unsafeGetTensorImpl()->set_version_counter(base.unsafeGetTensorImpl()->version_counter());
  }
  return alias;
}

at::Tensor blank_tensor(const Geometry& geometry, int64_t bytes) {
  c10::Allocator* const allocator = device_allocator();
  return tensor_on({c10::Storage::use_byte_size_t(), static_cast<size_t>(bytes),
                    allocator->allocate(bytes), allocator, /*resizable=*/true},
                   c10::DispatchKey::XLA, geometry, 0);
}

lazy::Location locate(const at::Tensor& tensor, int64_t bytes) {
  if (bytes == 0) return {};
  lazy::Location location = locate_storage(*tensor.storage().unsafeGetStorageImpl());
  location.offset += byte_offset(tensor);
  TORCH_CHECK(location.offset + bytes <= location.storage->bytes, "a tensor of size ",
              tensor.sizes(), " reaches beyond its storage of ", location.storage->bytes, " bytes");
  return location;
}

std::optional<std::pair<lazy::Storage*, lazy::Part>> as_small_part(const at::Tensor& tensor) {
  const auto storage_bytes = static_cast<int64_t>(tensor.storage().nbytes());
  if (!lazy::is_small_part(static_cast<int64_t>(tensor.nbytes()), storage_bytes))
    return std::nullopt;
  lazy::Footprint footprint = Geometry::of(tensor).footprint();
  const auto [storage, offset] = locate(tensor, footprint.bytes);
  return std::pair(storage, lazy::Part{std::move(footprint), offset});
}

void copy_lazy_bits(const at::Tensor& from, const at::Tensor& to) {
  to._set_conj(from.is_conj());
  to._set_neg(from.is_neg());
}

void resize_storage(const c10::Storage& storage, int64_t bytes, at::ScalarType type) {
  TORCH_CHECK(storage.resizable(), "Trying to resize storage that is not resizable");
  const at::Tensor resized = at::empty({bytes}, at::dtype(at::kByte).device(device()));
  if (const int64_t kept = std::min(bytes, static_cast<int64_t>(storage.nbytes())); kept > 0) {
    const auto size = static_cast<int64_t>(c10::elementSize(type));
    const Geometry old =
        kept % size == 0 ? Geometry{type, {kept / size}, {1}} : Geometry{at::kByte, {kept}, {1}};
    tensor_on(resized.storage(), c10::DispatchKey::XLA, old, 0)
        .copy_(tensor_on(storage, c10::DispatchKey::XLA, old, 0));
  }
  storage.set_data_ptr_noswap(resized.storage().set_data_ptr({}));
  storage.set_nbytes(bytes);
}

void resize_to(const at::Tensor& tensor, at::IntArrayRef sizes, at::OptionalIntArrayRef strides) {
  at::detail::check_size_nonnegative(sizes);
  const size_t size = tensor.element_size();
  const size_t offset = tensor.storage_offset();
  const size_t bytes = strides ? at::detail::computeStorageNbytes(sizes, *strides, size, offset)
                               : at::detail::computeStorageNbytesContiguous(sizes, size, offset);
  if (c10::multiply_integers(sizes) > 0 && bytes > tensor.storage().nbytes()) {
    resize_storage(tensor.storage(), static_cast<int64_t>(bytes), tensor.scalar_type());
  }
  if (strides) {
    tensor.unsafeGetTensorImpl()->set_sizes_and_strides(sizes, *strides);
  } else if (tensor.sizes() != sizes) {
    tensor.unsafeGetTensorImpl()->set_sizes_contiguous(sizes);
  }
}

}  // namespace quickmatch::bridge
