#include "lazy/storage_registry.h"

#include <vector>

#include "lazy/engine_lock.h"
#include "lazy/pending_calls.h"

namespace quickmatch::lazy {
namespace {

// Addresses that no processor maps. The range wraps around after 2^62 bytes.
constexpr uintptr_t kFirstToken = uintptr_t{1} << 62;
constexpr uintptr_t kTokenAlignment = 64;

struct Storages {
  std::vector<Storage*> all;
  uintptr_t used = 0;
};

Storages& storages() {
  static auto* const instance = new Storages;
  return *instance;
}

std::atomic<void (*)()> storage_listener = nullptr;

}  // namespace

void set_storage_listener(void (*listener)()) { storage_listener = listener; }

OwnedStorage new_storage(int64_t bytes) {
  if (const auto listener = storage_listener.load(std::memory_order_acquire)) listener();
  auto storage = std::make_unique<Storage>();
  storage->bytes = bytes;
  const EngineLock lock(engine_mutex());
  storage->token = kFirstToken + storages().used % kFirstToken;
  storages().used += (bytes / kTokenAlignment + 1) * kTokenAlignment;
  storage->position = storages().all.size();
  storages().all.push_back(storage.get());
  return OwnedStorage(storage.release());
}

void delete_storage(void* storage) {
  const std::unique_ptr<Storage> dead(static_cast<Storage*>(storage));
  const EngineLock lock(engine_mutex());
  std::vector<Storage*>& all = storages().all;
  all[dead->position] = all.back();
  all.back()->position = dead->position;
  all.pop_back();
  if (dead->writer) dead->writer->forget(*dead);
}

Storage* storage_at(uintptr_t address) {
  const EngineLock lock(engine_mutex());
  for (Storage* const storage : storages().all) {
    if (address - storage->token <= static_cast<uintptr_t>(storage->bytes)) return storage;
  }
  return nullptr;
}

bool device_was_used() {
  const EngineLock lock(engine_mutex());
  return storages().used > 0;
}

int64_t bytes_in_use() {
  const EngineLock lock(engine_mutex());
  int64_t bytes = 0;
  for (const Storage* const storage : storages().all) {
    const bool had_contents = storage->writer && storage->writer->has_old_contents(*storage);
    if ((storage->buffer || had_contents) && !storage->borrowed) bytes += storage->bytes;
  }
  return bytes;
}

}  // namespace quickmatch::lazy
