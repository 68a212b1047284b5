#include "cpu/runtime/buffer.h"

#include <algorithm>
#include <atomic>
#include <cstring>

#include "support/allocator.h"
#include "support/rounding.h"

namespace quickmatch::cpu {
namespace {

constexpr size_t kMaxPackedFormsPerBuffer = 64;  // a transposed convolution packs each phase apart

std::atomic<int64_t> prepacked_bytes = 0;

}  // namespace

int64_t prepack_budget() { return physical_memory_bytes() / 4; }

void copy_bytes(void* destination, const void* source, int64_t bytes, const ThreadPool& pool) {
  constexpr int64_t kMinShare = int64_t{128} << 10;
  const auto threads = static_cast<int>(std::min<int64_t>(bytes / kMinShare, pool.size()));
  if (threads <= 1) {
    if (bytes > 0) std::memcpy(destination, source, bytes);
    return;
  }
  const int64_t share = round_up(divide_up(bytes, threads), 64);
  pool.run(threads, [&](int index) {
    const int64_t start = index * share;
    std::memcpy(static_cast<char*>(destination) + start, static_cast<const char*>(source) + start,
                std::min(share, bytes - start));
  });
}

HostBuffer::~HostBuffer() {
  if (packed_) prepacked_bytes -= packed_->weight();
}

void HostBuffer::download(int64_t offset, int64_t bytes, void* destination) const {
  require(offset >= 0 && bytes >= 0 && offset + bytes <= size_, "cannot read ", bytes,
          " bytes at offset ", offset, " of a buffer of ", size_);
  copy_bytes(destination, static_cast<const char*>(memory_.get()) + offset, bytes, *pool_);
}

HostMemory HostBuffer::find_packed(const std::string& key) {
  const std::scoped_lock lock(mutex_);
  const HostMemory* found = packed_ ? packed_->find(key) : nullptr;
  return found == nullptr ? nullptr : *found;
}

void HostBuffer::keep_packed(const std::string& key, HostMemory memory, int64_t bytes) {
  const std::scoped_lock lock(mutex_);
  if (prepacked_bytes + bytes > prepack_budget()) return;
  // The limits are for a buffer that is read in ever new ways, such as slices of a table.
  const CacheLimits limits{.entries = kMaxPackedFormsPerBuffer, .weight = 8 * size_ + (1 << 20)};
  if (!packed_) packed_ = std::make_unique<LruCache<std::string, HostMemory>>(limits);
  const int64_t before = packed_->weight();
  packed_->insert(key, std::move(memory), bytes);
  prepacked_bytes += packed_->weight() - before;
}

}  // namespace quickmatch::cpu
