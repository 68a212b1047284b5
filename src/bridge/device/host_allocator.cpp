#include "bridge/device/host_allocator.h"

#include <c10/core/CPUAllocator.h>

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

}  // namespace

c10::Allocator* caching_host_allocator() {
  static auto* const allocator = new CachingHostAllocator;
  return allocator;
}

}  // namespace quickmatch::bridge
