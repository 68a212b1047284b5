#include "pjrt/runtime/buffer.h"

#include <algorithm>
#include <cstring>
#include <new>

namespace quickmatch::pjrt {
namespace {

constexpr int64_t kSmallBytes = int64_t{64} << 10;
// Downloading this many unwanted bytes is quicker than compiling a module that slices them off.
constexpr int64_t kSurplusBytes = int64_t{4} << 20;

HostMemory from(const HostMemory& memory, int64_t offset) {
  return {memory, static_cast<std::byte*>(memory.get()) + offset};
}

}  // namespace

HostMemory allocate_on_host(int64_t bytes) {
  static constexpr std::align_val_t kAlignment{64};
  void* const memory = operator new(bytes, kAlignment, std::nothrow);
  if (memory == nullptr)
    throw OutOfMemory(join_text("cannot allocate ", bytes, " bytes on the host"));
  return counted({memory, [](void* dead) { operator delete(dead, kAlignment); }}, bytes);
}

void DeviceBuffer::require_within(int64_t offset, int64_t bytes) const {
  require(offset >= 0 && bytes >= 0 && offset + bytes <= size_, "cannot read ", bytes,
          " bytes at offset ", offset, " of a buffer of ", size_);
}

std::pair<HostMemory, ArrayRef> DeviceBuffer::contents() const {
  const std::scoped_lock lock(mutex_);
  return {host_, array_};
}

void DeviceBuffer::download(int64_t offset, int64_t bytes, void* destination) const {
  try {
    copy_to_host(offset, bytes, destination);
  } catch (const Error&) {
    device_->queue().report_fault();
    throw;
  }
  device_->queue().report_fault();
}

void DeviceBuffer::copy_to_host(int64_t offset, int64_t bytes, void* destination) const {
  const auto [host, array] = contents();
  if (!host && offset == 0 && bytes == size_ && size_ > kSmallBytes) {
    return device_->queue().download(*array, destination);
  }
  if (bytes > 0) std::memcpy(destination, on_host(offset, bytes).get(), bytes);
}

HostMemory DeviceBuffer::on_host(int64_t offset, int64_t bytes) const {
  require_within(offset, bytes);
  auto [host, array] = contents();
  if (host) return from(host, offset);
  if (size_ - bytes > kSurplusBytes) {
    const DType dtype = array->type().type.dtype;
    const int64_t size = size_of(dtype);
    const int64_t first = offset / size;
    const int64_t end = (offset + bytes + size - 1) / size;
    array = device_->read(array, first * size, {{dtype, {end - first}}});
    offset -= first * size;
  }
  host = allocate_on_host(array->type().type.bytes());
  device_->queue().download(*array, host.get());
  const std::scoped_lock lock(mutex_);
  if (size_ <= kSmallBytes) host_ = host;
  return from(host, offset);
}

// Call with the mutex held. A buffer of which only a part is wanted is sent whole, and flat.
void DeviceBuffer::send(const PaddedType& wanted) {
  const auto* const bytes = static_cast<const uint8_t*>(host_.get());
  const Type& type = wanted.type;
  const bool fits = type.dtype == DType::Bool
                        ? std::all_of(bytes, bytes + size_, [](uint8_t byte) { return byte < 2; })
                        : size_ % size_of(type.dtype) == 0;
  const DType dtype = fits ? type.dtype : DType::U8;
  const PaddedType flat{{dtype, {size_ / size_of(dtype)}}};
  array_ = device_->queue().upload(bytes, fits && type.bytes() == size_ ? wanted : flat);
  if (size_ > kSmallBytes) host_.reset();
}

ArrayRef DeviceBuffer::on_device(int64_t offset, const PaddedType& type) {
  require_within(offset, type.type.bytes());
  const std::scoped_lock lock(mutex_);
  if (array_ && array_->type() == type) return array_;
  const bool is_whole = type.type.bytes() == size_;
  const bool is_bool = type.type.dtype == DType::Bool;
  if (host_ && !is_whole && size_ <= kSmallBytes && !is_bool) {
    return device_->queue().upload(from(host_, offset).get(), type);
  }
  if (host_ && (is_whole || !array_)) send(type);
  if (array_->type() == type) return array_;
  ArrayRef retyped = device_->read(array_, offset, type);
  // The next run probably wants the same type. Converting to bool loses bits, so that is not kept.
  if (is_whole && (!is_bool || array_->type().type.dtype == DType::Bool)) array_ = retyped;
  return retyped;
}

BufferRef DeviceBuffer::part(int64_t offset, const Type& type) {
  if (offset != 0 || type.bytes() != size_) {
    return std::make_shared<DeviceBuffer>(device_, on_device(offset, {type}));
  }
  const auto [host, array] = contents();
  const auto twin = std::make_shared<DeviceBuffer>(device_, host, size_);
  twin->array_ = array;
  return twin;
}

}  // namespace quickmatch::pjrt
