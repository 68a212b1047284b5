#include "support/allocator.h"

#include <malloc.h>
#include <pthread.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <bit>
#include <chrono>
#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>
#include <vector>

#include "support/errors.h"
#include "support/memory_limit.h"
#include "support/rounding.h"

namespace quickmatch {
namespace {

using Clock = std::chrono::steady_clock;

constexpr int64_t kCacheLine = 64;
constexpr int64_t kPage = 4096;
constexpr int64_t kHugePage = int64_t{2} << 20;
constexpr int64_t kMinMapped = int64_t{128} << 10;  // the C library caches smaller blocks well
// Beyond the peak, the cache keeps this much for a short time. A growing array leaves blocks behind
// that nothing will ask for again.
constexpr int64_t kSpareBytes = int64_t{32} << 20;
constexpr std::chrono::milliseconds kSpareTime(250);

// Sizes are rounded up by at most a sixteenth; pages that are never touched cost nothing.
int64_t size_class(int64_t bytes) {
  return round_up(bytes, static_cast<int64_t>(std::bit_floor(static_cast<uint64_t>(bytes))) / 16);
}

[[noreturn]] void refuse(int64_t bytes) {
  throw OutOfMemory(
      join_text("the xla device is out of memory: tried to allocate ", bytes, " bytes"));
}

char* map_pages(int64_t size, int64_t used) {
  const int64_t extra = size >= kHugePage ? kHugePage : 0;
  void* mapped =
      mmap(nullptr, size + extra, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapped == MAP_FAILED) return nullptr;
  auto* start = static_cast<char*>(mapped);
  if (extra == 0) return start;
  const int64_t lead = -reinterpret_cast<intptr_t>(start) & (kHugePage - 1);
  if (lead > 0) munmap(start, lead);
  munmap(start + lead + size, extra - lead);
  madvise(start + lead, used / kHugePage * kHugePage, MADV_HUGEPAGE);
  return start + lead;
}

// Live and cached blocks together stay near the most that was ever live at once.
class BlockCache {
 public:
  struct Block {
    char* start = nullptr;
    int64_t size = 0;
    Clock::time_point freed_at;
  };

  // Never destroyed, because buffers may be freed while the process exits.
  static BlockCache& instance() {
    static BlockCache* const cache = [] {
      const auto unlock = [] { instance().mutex_.unlock(); };
      pthread_atfork([] { instance().mutex_.lock(); }, unlock, unlock);
      return new BlockCache;
    }();
    return *cache;
  }

  Block take(int64_t bytes) {
    const int64_t size = size_class(bytes);
    const std::scoped_lock lock(mutex_);
    Block block;
    if (const auto fit = free_.lower_bound(size);
        fit != free_.end() && fit->first <= size + size / 4) {
      block = fit->second.back();
      fit->second.pop_back();
      if (fit->second.empty()) free_.erase(fit);
      cached_bytes_ -= block.size;
    } else {
      const int64_t below_peak = std::max<int64_t>(peak_bytes_ - live_bytes_ - size, 0);
      trim(below_peak + kSpareBytes);
      trim(below_peak, Clock::now() - kSpareTime);
      block = {map_pages(size, bytes), size};
      if (block.start == nullptr) {
        trim(0);
        block.start = map_pages(size, bytes);
      }
      if (block.start == nullptr) refuse(bytes);
    }
    live_bytes_ += block.size;
    peak_bytes_ = std::max(peak_bytes_, live_bytes_);
    if (peak_bytes_ - peak_at_release_ >= 2 * kSpareBytes) {
      peak_at_release_ = peak_bytes_;
      release_freed_heap();
    }
    return block;
  }

  void give_back(Block block) {
    const std::scoped_lock lock(mutex_);
    block.freed_at = Clock::now();
    free_[block.size].push_back(block);
    live_bytes_ -= block.size;
    cached_bytes_ += block.size;
  }

  void release() {
    const std::scoped_lock lock(mutex_);
    trim(0);
    peak_bytes_ = peak_at_release_ = live_bytes_;
    release_freed_heap();
  }

 private:
  void trim(int64_t limit, Clock::time_point freed_before = Clock::time_point::max()) {
    while (cached_bytes_ > limit) {
      const auto oldest = std::ranges::min_element(
          free_, {}, [](const auto& entry) { return entry.second.front().freed_at; });
      if (oldest->second.front().freed_at >= freed_before) return;
      munmap(oldest->second.front().start, oldest->first);
      cached_bytes_ -= oldest->first;
      oldest->second.erase(oldest->second.begin());
      if (oldest->second.empty()) free_.erase(oldest);
    }
  }

  std::mutex mutex_;
  std::map<int64_t, std::vector<Block>> free_;
  int64_t live_bytes_ = 0;
  int64_t cached_bytes_ = 0;
  int64_t peak_bytes_ = 0;
  int64_t peak_at_release_ = 0;
};

std::atomic<int64_t> total_bytes = 0;
std::atomic<int64_t> peak_total_bytes = 0;
std::atomic<AllocationListener> allocation_listener = nullptr;

void count(void* memory, int64_t bytes) {
  if (bytes == 0) return;
  const int64_t total = total_bytes += bytes;
  int64_t peak = peak_total_bytes;
  while (total > peak && !peak_total_bytes.compare_exchange_weak(peak, total)) {
  }
  if (const AllocationListener listener = allocation_listener) listener(memory, bytes, total);
}

// The deleter of all counted memory.
struct Release {
  int64_t counted_bytes = 0;
  bool has_read_slack = true;
  BlockCache::Block block;  // the cache's, or with no size the C library's
  HostMemory foreign;       // for memory from elsewhere

  void operator()(void* memory) {
    count(memory, -counted_bytes);
    block.size > 0 ? BlockCache::instance().give_back(block) : std::free(block.start);
    foreign.reset();  // a weak pointer may keep this object for longer
  }
};

HostMemory allocate(int64_t bytes, int64_t counted_bytes) {
  // The kernel might grant more, and then kill the process for using it.
  if (bytes < 0 || bytes > memory_limit()) refuse(bytes);
  if (bytes < kMinMapped) {
    // The C library's aligned_alloc is several times slower, as it bypasses the thread's cache.
    auto* const block = static_cast<char*>(std::malloc(bytes + kReadSlack + kCacheLine));
    if (block == nullptr) refuse(bytes);
    char* const start = block + (-reinterpret_cast<intptr_t>(block) & (kCacheLine - 1));
    count(start, counted_bytes);
    return {start, Release{.counted_bytes = counted_bytes, .block = {block}}};
  }
  // Arrays that are walked together start in different cache sets.
  const BlockCache::Block block = BlockCache::instance().take(bytes + kReadSlack + kPage);
  const auto page = static_cast<uint64_t>(reinterpret_cast<uintptr_t>(block.start) / kPage);
  const int64_t stagger = static_cast<int64_t>(page * 0x9E3779B97F4A7C15 >> 58) * kCacheLine;
  count(block.start + stagger, counted_bytes);
  return {block.start + stagger, Release{.counted_bytes = counted_bytes, .block = block}};
}

}  // namespace

void release_freed_heap() {
#ifdef __GLIBC__
  malloc_trim(0);
#endif
}

void release_cached_memory() { BlockCache::instance().release(); }

HostMemory allocate(int64_t bytes) { return allocate(bytes, bytes); }
HostMemory allocate_for_host(int64_t bytes) { return allocate(bytes, 0); }

HostMemory counted(HostMemory memory, int64_t bytes, bool has_read_slack) {
  void* const start = memory.get();
  count(start, bytes);
  return {start, Release{bytes, has_read_slack, {}, std::move(memory)}};
}

int64_t allocated_bytes() { return total_bytes; }
int64_t peak_allocated_bytes() { return peak_total_bytes; }
void reset_peak_allocated_bytes() { peak_total_bytes = total_bytes.load(); }
void set_allocation_listener(AllocationListener listener) { allocation_listener = listener; }

HostMemory with_read_slack(HostMemory memory, int64_t bytes) {
  const Release* const release = std::get_deleter<Release>(memory);
  if (release != nullptr && release->has_read_slack) return memory;
  const auto last = reinterpret_cast<intptr_t>(memory.get()) + bytes - 1;
  if (bytes > 0 && last % kPage + kReadSlack < kPage) return memory;
  HostMemory copy = allocate(bytes);
  if (bytes > 0) std::memcpy(copy.get(), memory.get(), bytes);
  return copy;
}

}  // namespace quickmatch
