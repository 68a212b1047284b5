// Lazy storages, and the addresses by which PyTorch knows them.
#pragma once

#include <llvm/ADT/ilist_node.h>

#include "lazy/symbolic_values.h"

namespace quickmatch::bridge {

class Tape;

// The state behind a device storage's DataPtr. The device's mutex guards the mutable part.
struct Storage : llvm::ilist_node<Storage> {
  // Its address as PyTorch sees it: the start of a range that is its own and is never mapped.
  uintptr_t token = 0;
  int64_t bytes = 0;

  // At most one of these four is set. With none, nothing was written yet.
  BufferRef buffer;
  std::shared_ptr<Tape> writer;
  std::exception_ptr error;
  Version symbolic;       // it depends on a placeholder
  int32_t slot = -1;      // in `writer`
  bool borrowed = false;  // as for Slot
};

Storage* new_storage(int64_t bytes);
void delete_storage(void* storage);
// The storage whose range holds `address`, or null. This searches them all.
Storage* storage_at(uintptr_t address);
bool device_was_used();
// The size of all storages that have their contents.
int64_t bytes_in_use();

// Where a tensor starts. An empty one needs no storage.
struct Location {
  Storage* storage = nullptr;
  int64_t offset = 0;  // in bytes
};

}  // namespace quickmatch::bridge
