// Device tensors: ordinary strided TensorImpls over lazy storages.
#pragma once

#include <ATen/core/Tensor.h>

#include "bridge/device/geometry.h"
#include "lazy/scheduler.h"

namespace quickmatch::bridge {

inline c10::Device device() { return {c10::kXLA, 0}; }
c10::Allocator* device_allocator();

void require_on_device(const at::Tensor& tensor, std::string_view operation);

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

// The storage and offset of a tensor that spans `bytes`. Throws if it reaches beyond its storage.
lazy::Location locate(const at::Tensor& tensor, int64_t bytes);

// The storage of `tensor` and its place there, if it is a small part of a large one.
std::optional<std::pair<lazy::Storage*, lazy::Part>> as_small_part(const at::Tensor& tensor);

// Copies the flags that mark a view as conjugated or negated.
void copy_lazy_bits(const at::Tensor& from, const at::Tensor& to);

// Keeps the contents that fit, which are copied as `type`.
void resize_storage(const c10::Storage& storage, int64_t bytes, at::ScalarType type);
// Gives `tensor` these sizes and strides, and grows its storage to fit.
void resize_to(const at::Tensor& tensor, at::IntArrayRef sizes, at::OptionalIntArrayRef strides);

}  // namespace quickmatch::bridge
