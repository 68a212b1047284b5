#include "bridge/device/host_allocator.h"

#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/alloc_cpu.h>

#include "support/allocator.h"
#include "support/errors.h"

namespace quickmatch::bridge {
namespace {

// The C library reuses smaller blocks well by itself.
constexpr size_t kMinCachedBytes = size_t{128} << 10;

class CachingHostAllocator final : public c10::Allocator {
 public:
  c10::DataPtr allocate(size_t bytes) override {
    if (bytes < kMinCachedBytes) return c10::GetCPUAllocator()->allocate(bytes);
    try {
      auto* const memory = new HostMemory(allocate_for_host(static_cast<int64_t>(bytes)));
      return {memory->get(), memory,
              [](void* context) { delete static_cast<HostMemory*>(context); }, c10::kCPU};
    } catch (const OutOfMemory& error) {
      C10_THROW_ERROR(OutOfMemoryError, error.what());
    }
  }

  bool is_simple_data_ptr(const c10::DataPtr& /*pointer*/) const override { return true; }

  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }
};

// Its blocks are those of PyTorch's default allocator, whose deleter frees them.
class PaddingAllocator final : public c10::Allocator {
 public:
  c10::DataPtr allocate(size_t bytes) override {
    const bool is_padded = bytes >= kMinCachedBytes && bytes <= INT64_MAX / 2;
    if (!is_padded) return c10::GetDefaultCPUAllocator()->allocate(bytes);
    try {
      void* const data = c10::alloc_cpu(bytes + kReadSlack);
      c10::profiledCPUMemoryReporter().New(data, bytes);
      return {data, data, raw_deleter(), c10::kCPU};
    } catch (const c10::Error&) {
      c10::GetDefaultCPUAllocator()->allocate(bytes);  // for an exception that has the right size
      throw;
    }
  }

  c10::DeleterFnPtr raw_deleter() const override {
    return c10::GetDefaultCPUAllocator()->raw_deleter();
  }

  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }
};

c10::Allocator* padding_allocator() {
  static auto* const allocator = new PaddingAllocator;
  return allocator;
}

}  // namespace

void pad_cpu_allocations() {
  if (c10::GetCPUAllocator() == c10::GetDefaultCPUAllocator())
    c10::SetCPUAllocator(padding_allocator());
}

bool has_read_slack(const c10::Storage& storage) {
  return storage.allocator() == padding_allocator() && storage.nbytes() >= kMinCachedBytes &&
         storage.data_ptr().get_deleter() == padding_allocator()->raw_deleter();
}

c10::Allocator* caching_host_allocator() {
  static auto* const allocator = new CachingHostAllocator;
  return allocator;
}

}  // namespace quickmatch::bridge
