// The engine's entry points. They decide which thread's list takes a call, and which lists must run
// before a value can be read.
#pragma once

#include "lazy/deferred_product.h"
#include "lazy/storage.h"
#include "lazy/trace/known_values.h"

namespace quickmatch::lazy {

// Adds a call to this thread's pending calls, and flushes them if the policy says so. There is one
// location for each of the spec's tensors. A call that reads a symbolic storage is never run: it
// makes the storages that it writes symbolic too. If `can_fail`, its source line is kept.
void record(std::shared_ptr<const CallSpec> spec, std::span<const Location> locations,
            std::span<const int64_t> scalars, bool can_fail = false);

// Keeps the compiler from merging or fusing this thread's later calls with its earlier ones. They
// all stay pending.
void add_optimization_barrier();

// Runs this thread's pending calls, and raises their first error. A FlushScope may give the cause.
void flush();

// How many calls a flush would run now.
size_t pending_call_count();

// Flushes if the pending calls touch at most `max_bytes`, and their signatures are older than the
// last flush, so that they probably have an executable. Returns whether none is left. That is never
// so while this thread captures, or refuses graph breaks.
bool flush_if_quick(int64_t max_bytes);

// A hash of the calls that this thread has recorded since it last asked.
uint64_t take_digest();

// While `calls` is set, all of this thread's calls are symbolic, and are added to it. Returns the
// previous value.
std::vector<CallRef>* capture_calls(std::vector<CallRef>* calls);
bool is_capturing();

// How the host can work out what `storage` holds, with no tensor of more than `max_bytes`.
RecipeRef recipe_of(const Storage& storage, int64_t max_bytes);

// The symbolic value of `storage`. This runs no calls, unless some of their list have started.
Version version_of(Storage& storage);
bool is_symbolic(const Storage& storage);
// Whether reading `storage` would flush, or fail because it depends on a placeholder.
bool is_pending(const Storage& storage);

// Runs the calls that `storage` waits for, if any. Null if nothing was ever written.
BufferRef contents(Storage& storage);

// Notes that a small view of `storage` was taken, so that a flush may compute only that part.
void note_view(Storage& storage, const Part& part);
// Runs what `storage` waits for, except the remainder of a deferred product. Returns whether such a
// remainder is left, with `part` already computed.
bool run_up_to_remainder(Storage& storage, const Part& part);

// Whether nothing was ever written to `storage`.
bool is_blank(const Storage& storage);

// Replaces all of the contents at once, even if an earlier pending call is going to fail.
void set_contents(Storage& storage, BufferRef buffer);
// The same, unless another thread has written since `storage` held `expected`. That returns false.
bool replace_contents(Storage& storage, const BufferRef& expected, BufferRef buffer);

}  // namespace quickmatch::lazy
