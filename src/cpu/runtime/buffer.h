// The CPU backend's buffers.
#pragma once

#include <mutex>
#include <optional>
#include <string>

#include "backend/backend.h"
#include "cpu/runtime/growing_array.h"
#include "cpu/runtime/thread_pool.h"
#include "passes/bounds.h"

namespace quickmatch::cpu {

// How much memory all prepacked arrays may hold together.
int64_t prepack_budget();

// Large copies are shared out among the pool's threads.
void copy_bytes(void* destination, const void* source, int64_t bytes, const ThreadPool& pool);

// Its value never changes, but the form in which it is held may: once a packed copy holds all of
// it, the plain bytes are dropped, and are rebuilt for whoever asks.
class HostBuffer final : public Buffer {
 public:
  using Unpack = std::function<void(const void* packed, void* plain)>;

  HostBuffer(HostMemory memory, int64_t size, PoolRef pool);
  HostBuffer(GrowingArray array, PoolRef pool);
  ~HostBuffer() override;
  HostBuffer(const HostBuffer&) = delete;
  HostBuffer& operator=(const HostBuffer&) = delete;

  int64_t size() const override { return size_; }
  HostMemory host_memory() const override;
  void download(int64_t offset, int64_t bytes, void* destination) const override;
  int64_t serial() const { return serial_; }  // never used twice
  // As host_memory, for a program that reads the plain bytes in each run. So they are kept for
  // good.
  HostMemory plain_memory();

  // A copy of signed bytes at half their size, or null if they do not all fit in four bits.
  static std::shared_ptr<HostBuffer> of_nibbles(std::span<const uint8_t> bytes, PoolRef pool);

  // Notes that it is the result of an append, as cpu/append.h means that.
  void mark_appended();
  // Whether it is such a result, and no program has read its plain bytes.
  bool is_only_appended_to() const;
  std::optional<GrowingArray> growing_array() const;

  // Bounds on its bytes as `dtype`: only zero, what fits four bits, or the whole type.
  Bounds bounds_as(DType dtype);

  // Whether it alone holds its plain bytes, and no program reads them.
  bool could_free_plain_bytes() const;
  void mark_adopted() { is_adopted_ = true; }  // its memory may belong to a CPU tensor

  // The prepacked form of these bytes that has this key, or null.
  HostMemory find_packed(const std::string& key);
  // Caches a prepacked form, if the budget allows.
  void keep_packed(const std::string& key, HostMemory memory, int64_t bytes);
  // Keeps a form whatever the budget, and in place of the plain bytes unless a program reads those.
  // `unpack` is null if the form holds only a part. If `may_hold_both`, plain bytes that the host
  // asks for a second time are kept.
  void replace_with_packed(const std::string& key, HostMemory memory, int64_t bytes, Unpack unpack,
                           bool may_hold_both);

 private:
  struct Derived;  // most buffers have none

  Derived& derived();
  HostMemory plain_or_rebuilt() const;

  mutable HostMemory memory_;
  int64_t size_;
  int64_t serial_;
  PoolRef pool_;
  mutable std::mutex mutex_;
  bool is_read_plain_ = false;
  bool is_appended_ = false;
  bool is_adopted_ = false;
  std::unique_ptr<GrowingArray> growing_;  // in place of `memory_`
  std::unique_ptr<Derived> derived_;
};

// Throws Error unless there is such an argument, with that many bytes.
HostBuffer& buffer_of(std::span<const Argument> arguments, int64_t index, int64_t bytes);

}  // namespace quickmatch::cpu
