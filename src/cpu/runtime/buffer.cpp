#include "cpu/runtime/buffer.h"

#include <algorithm>
#include <atomic>
#include <cstring>

#include "backend/metrics.h"
#include "cpu/runtime/suspended_runs.h"
#include "support/allocator.h"
#include "support/lru_cache.h"
#include "support/memory_limit.h"
#include "support/rounding.h"

namespace quickmatch::cpu {
namespace {

constexpr size_t kMaxPackedFormsPerBuffer = 64;  // a transposed convolution packs each phase apart

constexpr size_t kRun = 256;  // a loop of this fixed length is one that the C++ compiler vectorizes

std::atomic<int64_t> prepacked_bytes = 0;
std::atomic<int64_t> buffer_count = 0;

// The bits that are set in any of the bytes, after adding `bias`. It stops at one of the high four.
uint8_t bits_in_use(std::span<const uint8_t> bytes, uint8_t bias) {
  uint8_t bits = 0;
  for (; bytes.size() >= kRun && bits < 16; bytes = bytes.subspan(kRun)) {
    for (size_t index = 0; index < kRun; ++index) bits |= static_cast<uint8_t>(bytes[index] + bias);
  }
  for (const uint8_t byte : bytes.first(std::min(kRun, bytes.size())))
    bits |= static_cast<uint8_t>(byte + bias);
  return bits;
}

void join_nibbles(const uint8_t* __restrict low, const uint8_t* __restrict high,
                  uint8_t* __restrict both, size_t count) {
  const auto join = [&](size_t at) { both[at] = (low[at] & 15) | high[at] << 4; };
  for (size_t at = 0; at < count / kRun * kRun; ++at) join(at);
  for (size_t at = count / kRun * kRun; at < count; ++at) join(at);
}

void split_nibbles(const uint8_t* __restrict both, uint8_t* __restrict low,
                   uint8_t* __restrict high, size_t count) {
  const auto split = [&](size_t at) {
    low[at] = ((both[at] & 15) ^ 8) - 8;
    high[at] = (both[at] >> 4 ^ 8) - 8;
  };
  for (size_t at = 0; at < count / kRun * kRun; ++at) split(at);
  for (size_t at = count / kRun * kRun; at < count; ++at) split(at);
}

}  // namespace

int64_t prepack_budget() { return memory_limit() / 4; }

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

struct HostBuffer::Derived {
  // The limits are for a buffer that is read in ever new ways, such as slices of a table.
  explicit Derived(int64_t size)
      : forms({.entries = kMaxPackedFormsPerBuffer, .weight = 8 * size + (1 << 20)}) {}

  void keep(const std::string& key, HostMemory memory, int64_t bytes) {
    const int64_t before = forms.weight();
    forms.insert(key, std::move(memory), bytes);
    prepacked_bytes += forms.weight() - before;
  }

  LruCache<std::string, HostMemory> forms;
  // The form that the plain bytes can be rebuilt from, which is never evicted. Until a program has
  // packed them, it may be the nibbles of `of_nibbles`, which have no key.
  std::string whole_key;
  HostMemory whole;
  Unpack unpack;
  bool may_hold_both = false;
  bool was_rebuilt = false;
  std::array<std::optional<Bounds>, 2> bounds;  // unsigned, and signed
};

HostBuffer::HostBuffer(HostMemory memory, int64_t size, PoolRef pool)
    : memory_(std::move(memory)), size_(size), serial_(++buffer_count), pool_(std::move(pool)) {}

HostBuffer::HostBuffer(GrowingArray array, PoolRef pool)
    : HostBuffer(nullptr, array.blocks * (array.end - array.begin), std::move(pool)) {
  growing_ = std::make_unique<GrowingArray>(std::move(array));
}

std::shared_ptr<HostBuffer> HostBuffer::of_nibbles(std::span<const uint8_t> bytes, PoolRef pool) {
  if (bytes.size() % 2 != 0 || bits_in_use(bytes, 8) >= 16) return nullptr;
  const int64_t half = std::ssize(bytes) / 2;
  auto buffer = std::make_shared<HostBuffer>(nullptr, 2 * half, std::move(pool));
  Derived& own = buffer->derived();
  own.bounds[1] = bits_in_use(bytes, 0) == 0 ? Bounds{} : Bounds{-8, 7};
  own.whole = allocate(half);
  join_nibbles(bytes.data(), bytes.data() + half, static_cast<uint8_t*>(own.whole.get()), half);
  own.unpack = [half](const void* packed, void* plain) {
    auto* const low = static_cast<uint8_t*>(plain);
    split_nibbles(static_cast<const uint8_t*>(packed), low, low + half, half);
  };
  return buffer;
}

void HostBuffer::mark_appended() {
  const std::scoped_lock lock(mutex_);
  is_appended_ = true;
}

bool HostBuffer::is_only_appended_to() const {
  const std::scoped_lock lock(mutex_);
  return is_appended_ && !is_read_plain_;
}

std::optional<GrowingArray> HostBuffer::growing_array() const {
  finish_suspended_runs();
  const std::scoped_lock lock(mutex_);
  return growing_ ? std::optional(*growing_) : std::nullopt;
}

HostBuffer::~HostBuffer() {
  if (derived_) prepacked_bytes -= derived_->forms.weight();
}

HostBuffer::Derived& HostBuffer::derived() {
  if (!derived_) derived_ = std::make_unique<Derived>(size_);
  return *derived_;
}

HostMemory HostBuffer::plain_or_rebuilt() const {
  if (growing_) {
    HostMemory plain = allocate(size_);
    growing_->copy_to(plain.get());
    return plain;
  }
  if (memory_ || !derived_ || !derived_->whole) return memory_;
  static std::atomic<int64_t>& rebuilt = counter("WeightsUnpacked");
  ++rebuilt;
  HostMemory plain = allocate(size_);
  derived_->unpack(derived_->whole.get(), plain.get());
  if (std::exchange(derived_->was_rebuilt, true) && derived_->may_hold_both) memory_ = plain;
  return plain;
}

HostMemory HostBuffer::host_memory() const {
  finish_suspended_runs();
  const std::scoped_lock lock(mutex_);
  return plain_or_rebuilt();
}

HostMemory HostBuffer::plain_memory() {
  finish_suspended_runs();
  const std::scoped_lock lock(mutex_);
  is_read_plain_ = true;
  if (memory_) return memory_;
  memory_ = plain_or_rebuilt();
  growing_.reset();
  if (derived_ && derived_->whole_key.empty()) derived_->whole.reset();
  return memory_;
}

void HostBuffer::download(int64_t offset, int64_t bytes, void* destination) const {
  require(offset >= 0 && bytes >= 0 && offset + bytes <= size_, "cannot read ", bytes,
          " bytes at offset ", offset, " of a buffer of ", size_);
  copy_bytes(destination, static_cast<const char*>(host_memory().get()) + offset, bytes, *pool_);
}

Bounds HostBuffer::bounds_as(DType dtype) {
  finish_suspended_runs();
  const std::scoped_lock lock(mutex_);
  std::optional<Bounds>& bounds = derived().bounds[is_signed(dtype)];
  if (bounds) return *bounds;
  const HostMemory plain = plain_or_rebuilt();
  const std::span bytes(static_cast<const uint8_t*>(plain.get()), size_);
  const uint8_t bias = is_signed(dtype) ? 8 : 0;
  if (bits_in_use(bytes, 0) == 0) return *(bounds = Bounds{});
  return *(bounds = bits_in_use(bytes, bias) < 16 ? Bounds{-bias, 15 - bias} : Bounds::of(dtype));
}

bool HostBuffer::could_free_plain_bytes() const {
  const std::scoped_lock lock(mutex_);
  return memory_ && !is_read_plain_ && !is_adopted_;
}

HostMemory HostBuffer::find_packed(const std::string& key) {
  const std::scoped_lock lock(mutex_);
  if (!derived_) return nullptr;
  if (derived_->whole_key == key) return derived_->whole;
  const HostMemory* found = derived_->forms.find(key);
  return found == nullptr ? nullptr : *found;
}

void HostBuffer::keep_packed(const std::string& key, HostMemory memory, int64_t bytes) {
  const std::scoped_lock lock(mutex_);
  if (prepacked_bytes + bytes <= prepack_budget()) derived().keep(key, std::move(memory), bytes);
}

void HostBuffer::replace_with_packed(const std::string& key, HostMemory memory, int64_t bytes,
                                     Unpack unpack, bool may_hold_both) {
  const std::scoped_lock lock(mutex_);
  Derived& own = derived();
  if (!own.whole_key.empty() || !unpack) return own.keep(key, std::move(memory), bytes);
  own.whole_key = key;
  own.whole = std::move(memory);
  own.unpack = std::move(unpack);
  own.may_hold_both = may_hold_both;
  if (!is_read_plain_) memory_.reset();
}

HostBuffer& buffer_of(std::span<const Argument> arguments, int64_t index, int64_t bytes) {
  require(index < std::ssize(arguments) && arguments[index].buffer != nullptr, "argument ", index,
          " is missing");
  const auto& [buffer, offset, successor] = arguments[index];
  require(offset >= 0 && offset + bytes <= buffer->size(), "argument ", index, " needs ", bytes,
          " bytes at offset ", offset, " but has ", buffer->size());
  return static_cast<HostBuffer&>(*buffer);
}

}  // namespace quickmatch::cpu
