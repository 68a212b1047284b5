#include "bridge/device/host_allocator.h"

#include <c10/core/CPUAllocator.h>

#include <algorithm>
#include <list>

#include "bridge/device/process.h"

namespace quickmatch::bridge {
namespace {

constexpr size_t kLeastBytes = size_t{128} << 10;
constexpr size_t kMostIdleBytes = size_t{64} << 20;
constexpr size_t kMostIdleBlocks = 8;

struct Block {
  c10::DataPtr memory;
  size_t bytes;
};

class CachingHostAllocator final : public c10::Allocator {
 public:
  static CachingHostAllocator& instance() {
    static auto* const allocator = new CachingHostAllocator;
    return *allocator;
  }

  c10::DataPtr allocate(size_t bytes) override {
    c10::Allocator& plain = *c10::GetCPUAllocator();
    if (bytes < kLeastBytes || bytes > kMostIdleBytes) return plain.allocate(bytes);
    std::unique_ptr<Block> block = take(bytes);
    if (!block) block = std::make_unique<Block>(Block{plain.allocate(bytes), bytes});
    void* const data = block->memory.get();
    return {data, block.release(), give_back, c10::kCPU};
  }

  bool is_simple_data_ptr(const c10::DataPtr& /*pointer*/) const override { return true; }

  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }

 private:
  std::unique_ptr<Block> take(size_t bytes) {
    const std::scoped_lock lock(device_mutex());
    const auto found = std::ranges::find_if(idle_, [&](const auto& block) {
      return block->bytes >= bytes && block->bytes <= bytes + bytes / 4;
    });
    if (found == idle_.end()) return nullptr;
    std::unique_ptr<Block> block = std::move(*found);
    idle_.erase(found);
    idle_bytes_ -= block->bytes;
    return block;
  }

  static void give_back(void* context) {
    CachingHostAllocator& self = instance();
    const std::scoped_lock lock(device_mutex());
    self.idle_bytes_ += self.idle_.emplace_front(static_cast<Block*>(context))->bytes;
    while (self.idle_bytes_ > kMostIdleBytes || self.idle_.size() > kMostIdleBlocks) {
      self.idle_bytes_ -= self.idle_.back()->bytes;
      self.idle_.pop_back();
    }
  }

  std::list<std::unique_ptr<Block>> idle_;  // the most recent first
  size_t idle_bytes_ = 0;
};

}  // namespace

c10::Allocator* caching_host_allocator() { return &CachingHostAllocator::instance(); }

}  // namespace quickmatch::bridge
