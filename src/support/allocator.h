// Memory for buffers and arenas. Freed blocks are kept and reused, because touching fresh pages is
// an order of magnitude slower than writing to old ones.
#pragma once

#include <cstdint>

#include "ir/graph.h"

namespace quickmatch::cpu {

// At least `bytes`, aligned to a cache line, and followed by kReadSlack readable bytes. It may be
// freed on any thread, at any time. Throws OutOfMemory.
HostMemory allocate(int64_t bytes);

// Memory from elsewhere, copied only if reading past its end could cross into another page.
HostMemory with_read_slack(HostMemory memory, int64_t bytes);

struct MemoryUse {
  int64_t live_bytes = 0;
  int64_t cached_bytes = 0;
};
MemoryUse memory_use();

int64_t physical_memory_bytes();

}  // namespace quickmatch::cpu
