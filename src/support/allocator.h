// The one caching allocator, for buffers, arenas and tensors that are copied to the host. Freed
// blocks are reused, because touching fresh pages is ten times slower than writing to old ones.
#pragma once

#include <cstdint>
#include <memory>

namespace quickmatch {

// Host memory, with whatever keeps it alive.
using HostMemory = std::shared_ptr<void>;

// Generated code never masks a load, so it may read this many bytes past the end of an array.
inline constexpr int64_t kReadSlack = 512;

// At least `bytes`, aligned to a cache line, and followed by kReadSlack readable bytes. It may be
// freed on any thread, at any time. Throws OutOfMemory.
HostMemory allocate(int64_t bytes);
// The same for a CPU tensor, which does not count as the device's memory.
HostMemory allocate_for_host(int64_t bytes);

// Counts memory from elsewhere as the device's, for as long as the result is held.
HostMemory counted(HostMemory memory, int64_t bytes, bool has_read_slack = false);
int64_t allocated_bytes();
int64_t peak_allocated_bytes();
void reset_peak_allocated_bytes();
// It is told of each change, on the thread that makes it. `bytes` is negative for a release.
using AllocationListener = void (*)(void* memory, int64_t bytes, int64_t total);
void set_allocation_listener(AllocationListener listener);

// The same memory, or a copy if it has no slack and reading past its end could cross into another
// page.
HostMemory with_read_slack(HostMemory memory, int64_t bytes);

// Gives the cached blocks back to the system, for when less memory will be needed from now on.
void release_cached_memory();
// Gives back the pages that the C library keeps of freed memory, such as a compiler's or a CPU
// model's that has moved here.
void release_freed_heap();

}  // namespace quickmatch
