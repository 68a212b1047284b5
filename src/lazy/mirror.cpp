#include "lazy/mirror.h"

#include <llvm/ADT/ScopeExit.h>

#include <cstring>

#include "lazy/embedder.h"
#include "lazy/engine_lock.h"

namespace quickmatch::lazy {
namespace {

std::atomic<int64_t> mirror_count = 0;

bool has_bytes(const Buffer& buffer, const void* bytes) {
  const HostMemory own = buffer.bytes_at_hand();
  return own && std::memcmp(own.get(), bytes, buffer.size()) == 0;
}

}  // namespace

HostMemory acquire_mirror(Storage& storage) {
  EngineLock lock(engine_mutex());
  if (!storage.mirror) {
    storage.mirror = std::make_unique<Mirror>(allocate_for_host(storage.bytes), 0, true);
    ++mirror_count;
  }
  ++storage.mirror->users;
  HostMemory memory = storage.mirror->memory;
  lock.unlock();
  auto undo = llvm::make_scope_exit([&] { release_mirror(storage); });
  reconcile_mirror(storage);
  undo.release();
  return memory;
}

void release_mirror(Storage& storage) {
  const auto release = llvm::make_scope_exit([&] {
    const EngineLock lock(engine_mutex());
    if (--storage.mirror->users > 0) return;
    storage.mirror.reset();
    --mirror_count;
  });
  if (std::uncaught_exceptions() == 0) reconcile_mirror(storage);
}

bool mirrors_exist() { return mirror_count.load(std::memory_order_relaxed) > 0; }

void reconcile_mirror(Storage& storage) {
  EngineLock lock(engine_mutex());
  if (!storage.mirror || storage.writer || storage.error || storage.symbolic) return;
  const Mirror mirror = *storage.mirror;
  BufferRef buffer = storage.buffer;
  lock.unlock();
  const BlockingScope blocking;
  void* const bytes = mirror.memory.get();
  BufferRef written;
  if (mirror.is_behind) {
    buffer ? buffer->download(0, storage.bytes, bytes) : (void)std::memset(bytes, 0, storage.bytes);
  } else if (!buffer || !has_bytes(*buffer, bytes)) {
    written = embedder().backend().upload(bytes, {DType::U8, {storage.bytes}});
  }
  const EngineLock again(engine_mutex());
  if (storage.writer || storage.buffer != buffer || !storage.mirror) return;
  storage.mirror->is_behind = false;
  if (written) storage.buffer = std::move(written);
}

bool mark_mirror_behind(Storage& storage) {
  const EngineLock lock(engine_mutex());
  if (storage.mirror) storage.mirror->is_behind = true;
  return storage.mirror != nullptr;
}

}  // namespace quickmatch::lazy
