// Each thread's tape: which one takes a call, and which must run before a value can be read.
#pragma once

#include "lazy/storage.h"

namespace quickmatch::bridge {

// Adds a call to this thread's tape, which runs if that makes it long enough. There is one
// location for each of the recipe's tensors. A call that reads a symbolic storage goes on no tape,
// and makes the storages that it writes symbolic.
void record(std::shared_ptr<const Recipe> recipe, std::span<const Location> locations,
            std::span<const int64_t> scalars);

// Runs this thread's tape, and raises its first error. A Because may say why.
void flush();

// Sums up the calls that this thread has recorded since it last asked.
uint64_t take_digest();

// While `calls` is set, all of this thread's calls are symbolic, and are added to it. Returns what
// it replaces.
std::vector<CallRef>* capture_calls(std::vector<CallRef>* calls);
bool is_capturing();

// How the contents of `storage` come about. This runs nothing.
Version version_of(Storage& storage);
bool is_symbolic(const Storage& storage);
// Whether reading `storage` would run a tape, or fail for want of a placeholder's value.
bool is_pending(const Storage& storage);

// Runs the tape that `storage` waits for, if any. Null if nothing was ever written.
BufferRef contents(Storage& storage);

// Whether nothing was ever written to `storage`.
bool is_blank(const Storage& storage);

// Replaces all of the contents at once, with no regard for pending checks.
void set_contents(Storage& storage, BufferRef buffer);

}  // namespace quickmatch::bridge
