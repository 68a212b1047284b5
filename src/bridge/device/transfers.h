// Moves the contents of device tensors to and from CPU tensors.
#pragma once

#include "bridge/device/tensors.h"

namespace quickmatch::bridge {

// A CPU tensor on memory that it does not own.
at::Tensor host_tensor(void* data, const Geometry& geometry);

// A CPU storage that holds `memory`, and cannot be resized.
c10::Storage storage_on(HostMemory memory, int64_t bytes);

// Runs what `storage` waits for, and returns its bytes as a CPU storage that must not be written.
c10::Storage host_storage(lazy::Storage& storage);
// A CPU view of `tensor`'s elements: in `storage`, which has the bytes of its whole storage, or
// else in what `host_storage` returns.
at::Tensor host_view(const at::Tensor& tensor, c10::Storage storage);
at::Tensor host_view(const at::Tensor& tensor);

// A CPU tensor that aliases `tensor`: each sees what is written to the other.
at::Tensor host_alias(const at::Tensor& tensor);

// `tensor`'s elements laid out as `geometry`. This takes over its memory if nothing else refers to
// it, and otherwise copies.
HostMemory take_memory(at::Tensor tensor, const Geometry& geometry);
// Moves a CPU tensor to the device, by way of `take_memory`.
at::Tensor adopt(at::Tensor tensor);
// Gives a blank storage a copy of a dense CPU tensor of its size.
void upload(const at::Tensor& source, lazy::Storage& storage);

// As Buffer::download, but without the GIL, because it may wait for a run.
void download(const Buffer& buffer, int64_t offset, int64_t bytes, void* destination);

}  // namespace quickmatch::bridge
