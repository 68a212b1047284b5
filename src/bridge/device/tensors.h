// Device tensors: ordinary strided TensorImpls over lazy storages, and their way to and from the
// host.
#pragma once

#include <ATen/core/Tensor.h>

#include "lazy/scheduler.h"

namespace quickmatch::bridge {

inline c10::Device device() { return {c10::kXLA, 0}; }
c10::Allocator* device_allocator();

inline Dims to_dims(at::IntArrayRef values) { return Dims(values.begin(), values.end()); }

// Nothing for the types that the IR lacks.
std::optional<DType> to_dtype(at::ScalarType type);
at::ScalarType to_scalar_type(DType dtype);

// A tensor's metadata, without its place in a storage.
struct Geometry {
  at::ScalarType type = at::ScalarType::Undefined;  // as it is for an undefined tensor
  Dims sizes;
  Dims strides;

  static Geometry of(const at::Tensor& tensor);
  // The same if its strides are dense, and else the nearest that are.
  static Geometry dense_like(const at::Tensor& tensor);
  bool defined() const { return type != at::ScalarType::Undefined; }
  Footprint footprint() const;
};

// As Footprint::bytes.
int64_t span_bytes(const Geometry& geometry);

// A tensor that starts `offset` elements into `storage`.
at::Tensor tensor_on(c10::Storage storage, c10::DispatchKey key, const Geometry& geometry,
                     int64_t offset);
// A tensor that starts `offset` bytes into the storage of `base`, and shares its version counter.
at::Tensor alias_of(const at::Tensor& base, const Geometry& geometry, int64_t offset);
inline int64_t byte_offset(const at::Tensor& tensor) {
  return tensor.storage_offset() * tensor.element_size();
}
// A new device tensor with no contents yet, on a storage of `bytes`.
at::Tensor blank_tensor(const Geometry& geometry, int64_t bytes);

// Throws if a tensor that is not empty reaches beyond its storage in `bytes`.
Location locate(const at::Tensor& tensor, int64_t bytes);

// A CPU tensor on memory that it does not own.
at::Tensor host_tensor(void* data, const Geometry& geometry);
void copy_lazy_bits(const at::Tensor& from, const at::Tensor& to);

// Runs what `storage` waits for, and returns its bytes as a CPU storage that must not be written.
c10::Storage host_storage(Storage& storage);
// `tensor`'s elements in such a storage, or in a copy of it.
at::Tensor host_view(const at::Tensor& tensor, c10::Storage storage);
at::Tensor host_view(const at::Tensor& tensor);

// `tensor`'s elements laid out as `geometry`, in its own memory if nobody else can see that.
HostMemory take_memory(at::Tensor tensor, const Geometry& geometry);
// A device tensor with that memory.
at::Tensor adopt(at::Tensor tensor);
// Gives a blank storage a copy of a dense CPU tensor of its size.
void upload(const at::Tensor& source, Storage& storage);

// Gives `tensor` these sizes and strides, and grows its storage to fit.
void resize_to(const at::Tensor& tensor, at::IntArrayRef sizes, at::OptionalIntArrayRef strides);

}  // namespace quickmatch::bridge
