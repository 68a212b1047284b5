// The CPU backend's buffers.
#pragma once

#include <mutex>
#include <string>

#include "backend/backend.h"
#include "cpu/runtime/thread_pool.h"
#include "support/lru_cache.h"

namespace quickmatch::cpu {

// How much memory all prepacked arrays may hold together.
int64_t prepack_budget();

// Large copies are shared out among the pool's threads.
void copy_bytes(void* destination, const void* source, int64_t bytes, const ThreadPool& pool);

class HostBuffer final : public Buffer {
 public:
  HostBuffer(HostMemory memory, int64_t size, PoolRef pool)
      : memory_(std::move(memory)), size_(size), pool_(std::move(pool)) {}
  ~HostBuffer() override;
  HostBuffer(const HostBuffer&) = delete;
  HostBuffer& operator=(const HostBuffer&) = delete;

  int64_t size() const override { return size_; }
  const void* host_data() const override { return memory_.get(); }
  void download(int64_t offset, int64_t bytes, void* destination) const override;
  const HostMemory& memory() const { return memory_; }

  // The prepacked form of these bytes that has this key, or null.
  HostMemory find_packed(const std::string& key);
  // Caches a prepacked form, if the budget allows.
  void keep_packed(const std::string& key, HostMemory memory, int64_t bytes);

 private:
  HostMemory memory_;
  int64_t size_;
  PoolRef pool_;
  std::mutex mutex_;
  std::unique_ptr<LruCache<std::string, HostMemory>> packed_;  // most buffers have none
};

}  // namespace quickmatch::cpu
