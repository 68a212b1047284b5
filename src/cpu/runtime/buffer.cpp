#include "cpu/runtime/buffer.h"

#include <algorithm>
#include <atomic>
#include <cstring>

#include "support/allocator.h"
#include "support/rounding.h"

namespace quickmatch::cpu {
namespace {

constexpr size_t kMostFrozenOfOneBuffer = 64;  // a transposed convolution packs each phase apart

std::atomic<int64_t> frozen_bytes = 0;

}  // namespace

int64_t frozen_budget() { return physical_memory_bytes() / 4; }

void copy_bytes(void* destination, const void* source, int64_t bytes, const ThreadPool& pool) {
  constexpr int64_t kLeastShare = int64_t{128} << 10;
  const auto threads = static_cast<int>(std::min<int64_t>(bytes / kLeastShare, pool.size()));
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
  for (const Frozen& frozen : frozen_) frozen_bytes -= frozen.bytes;
}

void HostBuffer::download(int64_t offset, int64_t bytes, void* destination) const {
  require(offset >= 0 && bytes >= 0 && offset + bytes <= size_, "cannot read ", bytes,
          " bytes at offset ", offset, " of a buffer of ", size_);
  copy_bytes(destination, static_cast<const char*>(memory_.get()) + offset, bytes, *pool_);
}

HostMemory HostBuffer::find_frozen(const std::string& recipe) {
  const std::scoped_lock lock(mutex_);
  const auto found = std::ranges::find(frozen_, recipe, &Frozen::recipe);
  return found == frozen_.end() ? nullptr : found->memory;
}

void HostBuffer::keep_frozen(const std::string& recipe, HostMemory memory, int64_t bytes) {
  const std::scoped_lock lock(mutex_);
  int64_t held = bytes;
  for (const Frozen& frozen : frozen_) held += frozen.bytes;
  // A buffer that is read in ever new ways, such as slices of a table, forgets the oldest.
  while (!frozen_.empty() &&
         (frozen_.size() == kMostFrozenOfOneBuffer || held > 8 * size_ + (1 << 20))) {
    held -= frozen_.front().bytes;
    frozen_bytes -= frozen_.front().bytes;
    frozen_.erase(frozen_.begin());
  }
  if (frozen_bytes + bytes > frozen_budget()) return;
  frozen_bytes += bytes;
  frozen_.push_back({recipe, std::move(memory), bytes});
}

}  // namespace quickmatch::cpu
