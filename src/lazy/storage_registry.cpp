#include "lazy/storage.h"

#include <llvm/ADT/simple_ilist.h>

#include "bridge/device/process.h"
#include "lazy/pending_calls.h"

namespace quickmatch::bridge {
namespace {

// Addresses that no processor maps. The range wraps around after 2^62 bytes.
constexpr uintptr_t kFirstToken = uintptr_t{1} << 62;
constexpr uintptr_t kTokenAlignment = 64;

struct Storages {
  llvm::simple_ilist<Storage> all;
  uintptr_t used = 0;
};

Storages& storages() {
  static auto* const instance = new Storages;
  return *instance;
}

}  // namespace

Storage* new_storage(int64_t bytes) {
  auto storage = std::make_unique<Storage>();
  storage->bytes = bytes;
  const DeviceLock lock(device_mutex());
  storage->token = kFirstToken + storages().used % kFirstToken;
  storages().used += (bytes / kTokenAlignment + 1) * kTokenAlignment;
  storages().all.push_front(*storage);
  return storage.release();
}

void delete_storage(void* storage) {
  const std::unique_ptr<Storage> dead(static_cast<Storage*>(storage));
  const DeviceLock lock(device_mutex());
  storages().all.remove(*dead);
  if (dead->writer) dead->writer->forget(*dead);
}

Storage* storage_at(uintptr_t address) {
  const DeviceLock lock(device_mutex());
  for (Storage& storage : storages().all) {
    if (address - storage.token <= static_cast<uintptr_t>(storage.bytes)) return &storage;
  }
  return nullptr;
}

bool device_was_used() {
  const DeviceLock lock(device_mutex());
  return storages().used > 0;
}

int64_t bytes_in_use() {
  const DeviceLock lock(device_mutex());
  int64_t bytes = 0;
  for (const Storage& storage : storages().all) {
    const bool had_contents = storage.writer && storage.writer->has_old_contents(storage);
    if ((storage.buffer || had_contents) && !storage.borrowed) bytes += storage.bytes;
  }
  return bytes;
}

}  // namespace quickmatch::bridge
