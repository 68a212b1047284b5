// An array with spare room along one axis, which the buffers for its successive lengths share.
#pragma once

#include <atomic>
#include <cstring>

#include "support/allocator.h"

namespace quickmatch::cpu {

// Its value is the bytes from `begin` to `end` of each block, one block after another. Bytes that
// any such value includes are never written again.
struct GrowingArray {
  HostMemory memory;
  int64_t blocks = 0;
  int64_t pitch = 0;  // from one block to the next
  int64_t begin = 0;
  int64_t end = 0;
  std::shared_ptr<std::atomic<int64_t>> used;  // the greatest `end` that anyone has claimed

  char* block(int64_t index) const {
    return static_cast<char*>(memory.get()) + index * pitch + begin;
  }

  // Takes the next `bytes` of each block, unless another append has taken them.
  bool try_extend(int64_t bytes) {
    int64_t expected = end;
    if (end + bytes > pitch || !used->compare_exchange_strong(expected, end + bytes)) return false;
    end += bytes;
    return true;
  }

  void copy_to(void* plain) const {
    for (int64_t index = 0; index < blocks; ++index) {
      std::memcpy(static_cast<char*>(plain) + index * (end - begin), block(index), end - begin);
    }
  }
};

}  // namespace quickmatch::cpu
