#include "bridge/device/transfers.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/empty_strided.h>
#include <ATen/ops/zeros.h>
#include <c10/core/CPUAllocator.h>

#include "backend/metrics.h"
#include "bridge/device/backend_selection.h"
#include "bridge/device/host_allocator.h"
#include "lazy/mirror.h"

namespace quickmatch::bridge {
namespace {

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

}  // namespace

at::Tensor host_tensor(void* data, const Geometry& geometry) {
  return tensor_on({c10::Storage::use_byte_size_t(), static_cast<size_t>(span_bytes(geometry)),
                    c10::DataPtr(data, c10::kCPU)},
                   c10::DispatchKey::CPU, geometry, 0);
}

c10::Storage storage_on(HostMemory memory, int64_t bytes) {
  const void* const data = memory.get();
  return borrowed_storage(data, bytes, std::move(memory));
}

c10::Storage host_storage(lazy::Storage& storage) {
  BufferRef buffer = lazy::contents(storage);
  if (!buffer) return at::zeros({storage.bytes}, at::kByte).storage();
  if (HostMemory memory = buffer->host_memory()) {
    // Holding the buffer too keeps it from being donated.
    const void* const data = memory.get();
    return borrowed_storage(data, storage.bytes, std::pair(std::move(buffer), std::move(memory)));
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
  lazy::Storage* const storage = locate(tensor, span_bytes(geometry)).storage;
  return storage != nullptr ? host_view(tensor, host_storage(*storage))
                            : host_tensor(nullptr, geometry);
}

at::Tensor host_alias(const at::Tensor& tensor) {
  const Geometry geometry = Geometry::of(tensor);
  lazy::Storage* const storage = locate(tensor, span_bytes(geometry)).storage;
  if (storage == nullptr) return host_view(tensor);
  lazy::contents(*storage);
  // As in eager. A resize would replace the storage that the mirror belongs to.
  tensor.storage().unsafeGetStorageImpl()->set_resizable(false);
  const auto release = [kept = tensor.storage(), storage](void* /*bytes*/) {
    try {
      lazy::release_mirror(*storage);
    } catch (const std::exception& error) {
      TORCH_WARN("the last writes to a NumPy array did not reach its tensor: ", error.what());
    }
  };
  return host_view(tensor,
                   storage_on({lazy::acquire_mirror(*storage).get(), release}, storage->bytes));
}

HostMemory take_memory(at::Tensor tensor, const Geometry& geometry) {
  const bool is_private = tensor.use_count() == 1 && tensor.storage().use_count() == 1 &&
                          tensor.storage().resizable() &&
                          tensor.storage().allocator() == c10::GetCPUAllocator();
  if (!is_private || tensor.storage_offset() != 0 || !is_laid_out_as(tensor, geometry) ||
      std::cmp_not_equal(tensor.storage().nbytes(), span_bytes(geometry))) {
    tensor = at::empty_strided(geometry.sizes, geometry.strides, geometry.type).copy_(tensor);
  }
  const bool has_slack = has_read_slack(tensor.storage());
  const auto owner = std::make_shared<c10::DataPtr>(
      tensor.storage().unsafeGetStorageImpl()->set_data_ptr({nullptr, c10::kCPU}));
  return counted({owner, owner->get()}, span_bytes(geometry), has_slack);
}

at::Tensor adopt(at::Tensor tensor) {
  if (!tensor.defined()) return tensor;
  const Geometry geometry = Geometry::dense_like(tensor);
  const int64_t bytes = span_bytes(geometry);
  at::Tensor result = blank_tensor(geometry, bytes);
  if (bytes == 0) return result;
  HostMemory memory = take_memory(std::move(tensor), geometry);
  lazy::set_contents(*locate(result, bytes).storage, with_backend([&](Backend& backend) {
    return backend.adopt(std::move(memory), {DType::U8, {bytes}});
  }));
  return result;
}

void upload(const at::Tensor& source, lazy::Storage& storage) {
  lazy::set_contents(storage, with_backend([&](Backend& backend) {
                       const Timed timed("TransferToDeviceTime", Activity::Copies);
                       const DType dtype =
                           source.scalar_type() == at::kChar ? DType::I8 : DType::U8;
                       return backend.upload(source.const_data_ptr(), {dtype, {storage.bytes}});
                     }));
}

void download(const Buffer& buffer, int64_t offset, int64_t bytes, void* destination) {
  with_backend([&](Backend& /*backend*/) { buffer.download(offset, bytes, destination); });
}

}  // namespace quickmatch::bridge
