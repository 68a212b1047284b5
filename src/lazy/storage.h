// A storage whose contents may still be pending.
#pragma once

#include "lazy/trace/symbolic_values.h"

namespace quickmatch::lazy {

class PendingCalls;

// A copy of a storage's bytes that the host may read and write. See mirror.h.
struct Mirror {
  HostMemory memory;
  int users = 0;
  bool is_behind = false;  // the device has written since it was copied
};

// The state behind a device tensor's storage. The engine's mutex guards its mutable fields.
struct Storage {
  size_t position = 0;  // in the registry
  // Its address as PyTorch sees it: the start of a unique range that is never mapped.
  uintptr_t token = 0;
  int64_t bytes = 0;

  // At most one of these four is set. With none, nothing was written yet.
  BufferRef buffer;
  std::shared_ptr<PendingCalls> writer;
  std::exception_ptr error;
  Version symbolic;       // it depends on a placeholder
  int32_t slot = -1;      // in `writer`
  bool borrowed = false;  // as in Slot

  std::unique_ptr<Mirror> mirror;
  // A call on the whole storage that follows the writes of each flush, to restore its sharding.
  std::shared_ptr<const CallSpec> epilogue;
};

// Where a tensor starts. An empty one needs no storage.
struct Location {
  Storage* storage = nullptr;
  int64_t offset = 0;  // in bytes
};

}  // namespace quickmatch::lazy
