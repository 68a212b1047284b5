#include "bridge/device/tensors.h"

#include <ATen/EmptyTensor.h>
#include <ATen/ExpandUtils.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_strided.h>
#include <ATen/ops/zeros.h>
#include <c10/core/CPUAllocator.h>

#include "backend/metrics.h"
#include "bridge/device/backend_selection.h"
#include "bridge/device/process.h"

namespace quickmatch::bridge {
namespace {

constexpr at::ScalarType kScalarTypes[kDTypeCount] = {
    at::kBool, at::kByte, at::kUInt16, at::kUInt32,   at::kUInt64, at::kChar,  at::kShort,
    at::kInt,  at::kLong, at::kHalf,   at::kBFloat16, at::kFloat,  at::kDouble};

// The state lives in the DataPtr's context, because PyTorch makes plain StorageImpls by itself.
class DeviceAllocator final : public c10::Allocator {
 public:
  c10::DataPtr allocate(size_t bytes) override {
    backend();  // a device that cannot start says so before anything is recorded for it
    Storage* const storage = new_storage(static_cast<int64_t>(bytes));
    void* const address = bytes > 0 ? reinterpret_cast<void*>(storage->token) : nullptr;
    return {address, storage, delete_storage, device()};
  }

  void copy_data(void* /*to*/, const void* /*from*/, size_t /*bytes*/) const override {
    TORCH_CHECK_NOT_IMPLEMENTED(false, "the xla device cannot copy memory by its address");
  }
};

// A slice of a storage, or a tensor made from a pointer, has an address but no context of ours.
Location locate(const c10::StorageImpl& impl) {
  const c10::DataPtr& pointer = impl.data_ptr();
  if (pointer.get_deleter() == delete_storage) [[likely]] {
    return {static_cast<Storage*>(pointer.get_context()), 0};
  }
  const auto address = reinterpret_cast<uintptr_t>(pointer.get());
  Storage* const storage = storage_at(address);
  TORCH_CHECK(storage != nullptr, "this tensor's memory does not belong to the xla device");
  return {storage, static_cast<int64_t>(address - storage->token)};
}

template <typename Owner>
c10::Storage borrowed_storage(const void* data, int64_t bytes, Owner owner) {
  c10::DataPtr pointer(
      const_cast<void*>(data), new Owner(std::move(owner)),  // NOLINT
      [](void* context) { delete static_cast<Owner*>(context); }, c10::kCPU);
  return {c10::Storage::use_byte_size_t(), static_cast<size_t>(bytes), std::move(pointer)};
}

bool is_laid_out_as(const at::Tensor& tensor, const Geometry& geometry) {
  for (int64_t dim = 0; dim < tensor.dim(); ++dim) {
    if (tensor.size(dim) != 1 && tensor.stride(dim) != geometry.strides[dim]) return false;
  }
  return tensor.scalar_type() == geometry.type && !tensor.is_conj() && !tensor.is_neg();
}

template <typename Make>
BufferRef new_buffer(Make make) {
  try {
    const Busy busy;
    return make(backend());
  } catch (const OutOfMemory& error) {
    C10_THROW_ERROR(OutOfMemoryError, error.what());
  }
}

void grow_storage(const at::Tensor& tensor, int64_t bytes) {
  const c10::Storage& storage = tensor.storage();
  TORCH_CHECK(storage.resizable(), "Trying to resize storage that is not resizable");
  const at::Tensor grown = at::empty({bytes}, tensor.options().dtype(at::kByte));
  if (storage.nbytes() > 0) {
    const int64_t size = tensor.element_size();
    const auto old_bytes = static_cast<int64_t>(storage.nbytes());
    const Geometry old = old_bytes % size == 0
                             ? Geometry{tensor.scalar_type(), {old_bytes / size}, {1}}
                             : Geometry{at::kByte, {old_bytes}, {1}};
    tensor_on(grown.storage(), c10::DispatchKey::XLA, old, 0)
        .copy_(tensor_on(storage, c10::DispatchKey::XLA, old, 0));
  }
  storage.unsafeGetStorageImpl()->swap_data_ptr(*grown.storage().unsafeGetStorageImpl());
}

}  // namespace

c10::Allocator* device_allocator() {
  static auto* const allocator = new DeviceAllocator;
  return allocator;
}

std::optional<DType> to_dtype(at::ScalarType type) {
  const auto* const found = std::ranges::find(kScalarTypes, type);
  if (found == std::end(kScalarTypes)) return std::nullopt;
  return static_cast<DType>(found - kScalarTypes);
}

at::ScalarType to_scalar_type(DType dtype) { return kScalarTypes[static_cast<int>(dtype)]; }

Geometry Geometry::of(const at::Tensor& tensor) {
  if (!tensor.defined()) return {};
  return {tensor.scalar_type(), to_dims(tensor.sizes()), to_dims(tensor.strides())};
}

Geometry Geometry::dense_like(const at::Tensor& tensor) {
  Geometry geometry = of(tensor);
  if (tensor.defined() && !tensor.is_non_overlapping_and_dense()) {
    geometry.strides = to_dims(at::infer_dense_strides(tensor.sizes(), tensor.strides()));
  }
  return geometry;
}

Footprint Geometry::footprint() const {
  const auto size = static_cast<int64_t>(c10::elementSize(type));
  const std::optional<DType> known = to_dtype(type);
  Footprint result{.window = {sizes, strides}, .bytes = span_bytes(*this), .opaque = !known};
  result.dense = result.bytes == product(sizes) * size && result.window.is_injective();
  if (known) {
    result.dtype = *known;
  } else if (size < 8) {
    result.dtype = size == 1 ? DType::U8 : size == 2 ? DType::U16 : DType::U32;
  } else {
    result.dtype = DType::U64;
    for (int64_t& stride : result.window.strides) stride *= size / 8;
    result.window.shape.push_back(size / 8);
    result.window.strides.push_back(1);
  }
  return result;
}

at::Tensor tensor_on(c10::Storage storage, c10::DispatchKey key, const Geometry& geometry,
                     int64_t offset) {
  at::Tensor tensor = at::detail::make_tensor<c10::TensorImpl>(
      std::move(storage), c10::DispatchKeySet(key), c10::scalarTypeToTypeMeta(geometry.type));
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(at::IntArrayRef(geometry.sizes),
                                                      at::IntArrayRef(geometry.strides), offset);
  return tensor;
}

int64_t span_bytes(const Geometry& geometry) {
  return static_cast<int64_t>(at::detail::computeStorageNbytes(at::IntArrayRef(geometry.sizes),
                                                               at::IntArrayRef(geometry.strides),
                                                               c10::elementSize(geometry.type)));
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

Location locate(const at::Tensor& tensor, int64_t bytes) {
  if (bytes == 0) return {};
  Location location = locate(*tensor.storage().unsafeGetStorageImpl());
  location.offset += byte_offset(tensor);
  TORCH_CHECK(location.offset + bytes <= location.storage->bytes, "a tensor of size ",
              tensor.sizes(), " reaches beyond its storage of ", location.storage->bytes, " bytes");
  return location;
}

at::Tensor host_tensor(void* data, const Geometry& geometry) {
  return tensor_on({c10::Storage::use_byte_size_t(), static_cast<size_t>(span_bytes(geometry)),
                    c10::DataPtr(data, c10::kCPU)},
                   c10::DispatchKey::CPU, geometry, 0);
}

void copy_lazy_bits(const at::Tensor& from, const at::Tensor& to) {
  to._set_conj(from.is_conj());
  to._set_neg(from.is_neg());
}

c10::Storage host_storage(Storage& storage) {
  BufferRef buffer = contents(storage);
  if (!buffer) return at::zeros({storage.bytes}, at::kByte).storage();
  if (const void* const data = buffer->host_data()) {
    return borrowed_storage(data, storage.bytes, std::move(buffer));
  }
  const at::Tensor copy = at::empty({storage.bytes}, at::kByte);
  download(*buffer, 0, storage.bytes, copy.mutable_data_ptr());
  return copy.storage();
}

at::Tensor host_view(const at::Tensor& tensor, c10::Storage storage) {
  const Geometry geometry = Geometry::of(tensor);
  const int64_t offset = locate(tensor, span_bytes(geometry)).offset;
  TORCH_CHECK(offset % tensor.element_size() == 0, "this tensor's storage is not aligned for ",
              tensor.scalar_type());
  at::Tensor view = tensor_on(std::move(storage), c10::DispatchKey::CPU, geometry,
                              offset / tensor.element_size());
  copy_lazy_bits(tensor, view);
  return view;
}

at::Tensor host_view(const at::Tensor& tensor) {
  const Geometry geometry = Geometry::of(tensor);
  Storage* const storage = locate(tensor, span_bytes(geometry)).storage;
  return storage != nullptr ? host_view(tensor, host_storage(*storage))
                            : host_tensor(nullptr, geometry);
}

HostMemory take_memory(at::Tensor tensor, const Geometry& geometry) {
  const bool is_private = tensor.use_count() == 1 && tensor.storage().use_count() == 1 &&
                          tensor.storage().resizable() &&
                          tensor.storage().allocator() == c10::GetCPUAllocator();
  if (!is_private || tensor.storage_offset() != 0 || !is_laid_out_as(tensor, geometry) ||
      std::cmp_not_equal(tensor.storage().nbytes(), span_bytes(geometry))) {
    tensor = at::empty_strided(geometry.sizes, geometry.strides, geometry.type).copy_(tensor);
  }
  const auto owner = std::make_shared<c10::DataPtr>(
      tensor.storage().unsafeGetStorageImpl()->set_data_ptr({nullptr, c10::kCPU}));
  return {owner, owner->get()};
}

at::Tensor adopt(at::Tensor tensor) {
  if (!tensor.defined()) return tensor;
  const Geometry geometry = Geometry::dense_like(tensor);
  const int64_t bytes = span_bytes(geometry);
  at::Tensor result = blank_tensor(geometry, bytes);
  if (bytes == 0) return result;
  HostMemory memory = take_memory(std::move(tensor), geometry);
  set_contents(*locate(result, bytes).storage, new_buffer([&](Backend& backend) {
    return backend.adopt(std::move(memory), {DType::U8, {bytes}});
  }));
  return result;
}

void upload(const at::Tensor& source, Storage& storage) {
  set_contents(storage, new_buffer([&](Backend& backend) {
                 const Timed timed("TransferToDeviceTime");
                 return backend.upload(source.const_data_ptr(), {DType::U8, {storage.bytes}});
               }));
}

void resize_to(const at::Tensor& tensor, at::IntArrayRef sizes, at::OptionalIntArrayRef strides) {
  at::detail::check_size_nonnegative(sizes);
  const size_t size = tensor.element_size();
  const size_t offset = tensor.storage_offset();
  const size_t bytes = strides ? at::detail::computeStorageNbytes(sizes, *strides, size, offset)
                               : at::detail::computeStorageNbytesContiguous(sizes, size, offset);
  if (c10::multiply_integers(sizes) > 0 && bytes > tensor.storage().nbytes()) {
    grow_storage(tensor, static_cast<int64_t>(bytes));
  }
  if (strides) {
    tensor.unsafeGetTensorImpl()->set_sizes_and_strides(sizes, *strides);
  } else if (tensor.sizes() != sizes) {
    tensor.unsafeGetTensorImpl()->set_sizes_contiguous(sizes);
  }
}

}  // namespace quickmatch::bridge
