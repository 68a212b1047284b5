// Creates and destroys storages, and finds them by the addresses that PyTorch knows them by.
#pragma once

#include "lazy/storage.h"

namespace quickmatch::lazy {

// Destroys a storage from `new_storage`. A pending call that writes it is left with a dead result.
// The parameter is untyped so that this function can be the deleter of a c10::DataPtr.
void delete_storage(void* storage);
struct StorageDeleter {
  void operator()(Storage* storage) const { delete_storage(storage); }
};
using OwnedStorage = std::unique_ptr<Storage, StorageDeleter>;

OwnedStorage new_storage(int64_t bytes);
// `listener`, unless it is null, is called as each storage is made.
void set_storage_listener(void (*listener)());
// The storage whose range holds `address`, or null. This takes time linear in their number.
Storage* storage_at(uintptr_t address);
bool device_was_used();
// The total size of the storages that hold a buffer of their own.
int64_t bytes_in_use();

}  // namespace quickmatch::lazy
