// Lets the host alias a storage, as a NumPy array aliases its tensor.
//
// Buffers are immutable, so the host gets a copy, the mirror. For as long as that is in use, each
// read on the device first takes over what the host has written, and each write on the device runs
// at once and is copied back.
#pragma once

#include "lazy/storage.h"

namespace quickmatch::lazy {

// Returns the storage's mirror. Each call needs a `release_mirror`. Nothing may be pending for it.
HostMemory acquire_mirror(Storage& storage);
void release_mirror(Storage& storage);

// Whether any storage has a mirror. This is quick.
bool mirrors_exist();
// Copies from whichever side has written to the other, unless a write is pending.
void reconcile_mirror(Storage& storage);
// Returns whether it has a mirror.
bool mark_mirror_behind(Storage& storage);

}  // namespace quickmatch::lazy
