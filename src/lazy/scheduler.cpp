#include "lazy/scheduler.h"

#include <unordered_map>

#include "lazy/engine_lock.h"
#include "lazy/mirror.h"
#include "lazy/mode.h"
#include "lazy/observer.h"
#include "lazy/pending_calls.h"

namespace quickmatch::lazy {
namespace {

thread_local std::vector<CallRef>* captured = nullptr;
thread_local bool is_capture_at_barrier = false;

// After its thread has ended, a list of pending calls lives for as long as a storage waits for it.
struct ThreadState {
  std::shared_ptr<PendingCalls> pending = std::make_shared<PendingCalls>();

  ~ThreadState() {
    const EngineLock lock(engine_mutex());
    for (PendingCalls* each = pending.get(); each != nullptr; each = each->inner.get())
      each->disown();
  }
};

// Call with the engine's mutex held.
PendingCalls& own_pending_calls() {
  thread_local const ThreadState own;
  PendingCalls* pending = own.pending.get();
  while (pending->is_running_here()) {
    if (!pending->inner) pending->inner = std::make_shared<PendingCalls>();
    pending = pending->inner.get();
  }
  return *pending;
}

void run_unlocked(PendingCalls& pending, EngineLock& lock, std::string_view why) {
  const std::string_view foreign =
      pending.is_remainder() ? "more was read of a product than the view that had been computed"
                             : "a value was pending on another thread";
  const FlushScope flush_scope({pending.is_own() ? why : foreign});
  if (pending.is_own() && !pending.is_running()) require_flush_allowed(FlushScope::current());
  const std::shared_ptr<PendingCalls> held = pending.shared_from_this();
  lock.unlock();
  if (const std::exception_ptr error = pending.run()) std::rethrow_exception(error);
  lock.lock();
}

void raise_kept_error(PendingCalls& pending) {
  if (pending.error) std::rethrow_exception(std::exchange(pending.error, nullptr));
}

// The list that must run before `pending` can take a call on these tensors, if there is one.
PendingCalls* blocker(PendingCalls& pending, const CallSpec& spec,
                      std::span<const Location> locations) {
  if (pending.is_running()) return &pending;
  for (size_t index = 0; index < locations.size(); ++index) {
    const auto [storage, offset] = locations[index];
    PendingCalls* const writer = storage == nullptr ? nullptr : storage->writer.get();
    if (writer == nullptr || writer == &pending) continue;
    if (!writer->has_part(spec.tensors[index], offset)) return writer;
  }
  return nullptr;
}

constexpr std::string_view kValueNeeded = "a value was read on the host";

// Raises the error of any storage whose contents the call needs. Returns whether one is symbolic.
bool inspect_arguments(const CallSpec& spec, std::span<const Location> locations) {
  bool is_symbolic = false;
  for (int index = 0; index < spec.arguments; ++index) {
    const Storage* const storage = locations[index].storage;
    if (storage == nullptr || (!storage->error && !storage->symbolic)) continue;
    const Footprint& footprint = spec.tensors[index];
    if (storage->error && uses_contents(footprint, storage->bytes)) {
      std::rethrow_exception(storage->error);
    }
    is_symbolic |= storage->symbolic && uses_contents(footprint, storage->bytes);
  }
  return is_symbolic;
}

void run_ahead(PendingCalls& pending, EngineLock& lock) {
  lock.unlock();
  const bool needs_whole_graph = RunRecorder::is_wanted() || mode() == Mode::Check;
  const int threads = needs_whole_graph ? 1 : embedder().backend().host_threads();
  lock.lock();
  if (pending.may_run_ahead()) pending.run_ahead(threads);
}

// The writer of `storage`, if it has one, must not have started.
Version current_version(const Storage& storage) {
  if (storage.symbolic) return storage.symbolic;
  if (storage.writer) return storage.writer->version_of(storage);
  return first_version(storage.buffer, storage.bytes);
}

void record_symbolic(std::shared_ptr<const CallSpec> spec, std::span<const Location> locations,
                     std::span<const int64_t> scalars, int32_t site) {
  std::unordered_map<Storage*, Version> versions;
  std::vector<SymbolicRef> refs;
  for (size_t index = 0; index < locations.size(); ++index) {
    const auto [storage, offset] = locations[index];
    refs.push_back({nullptr, offset});
    if (storage == nullptr) continue;
    const bool is_foreign = storage->writer || (storage->buffer && spec->tensors[index].written);
    require(captured == nullptr || !is_foreign, spec->name,
            " cannot be replayed: it writes to, or waits for, a tensor that is not an input");
    refs.back().version = &versions.try_emplace(storage, current_version(*storage)).first->second;
  }
  const CallRef call = make_symbolic_call(std::move(spec), refs, scalars, site,
                                          std::exchange(is_capture_at_barrier, false));
  if (captured != nullptr) captured->push_back(call);
  for (auto& [storage, version] : versions) {
    if (version.writer != call) continue;
    if (storage->writer) storage->writer->forget(*storage);
    storage->writer.reset();
    storage->buffer.reset();
    storage->error = nullptr;
    storage->symbolic = std::move(version);
  }
}

void record_call(std::shared_ptr<const CallSpec> spec, std::span<const Location> locations,
                 std::span<const int64_t> scalars, bool can_fail) {
  int32_t site = current_site();
  if (site < 0 && can_fail) site = embedder().source_line();
  EngineLock lock(engine_mutex());
  PendingCalls& pending = own_pending_calls();
  while (PendingCalls* const other = blocker(pending, *spec, locations))
    run_unlocked(*other, lock, kValueNeeded);
  raise_kept_error(pending);
  if (inspect_arguments(*spec, locations) || captured != nullptr) [[unlikely]] {
    if (!pending.has_started()) return record_symbolic(std::move(spec), locations, scalars, site);
    const FlushScope flush_scope({.what = kValueNeeded, .is_exempt = true});
    run_unlocked(pending, lock, kValueNeeded);
    lock.unlock();
    return record_call(std::move(spec), locations, scalars, can_fail);
  }

  const bool is_due = pending.append(std::move(spec), locations, scalars, site);
  const FlushPolicy policy = flush_policy();
  if (policy == FlushPolicy::AfterEachCall) return run_unlocked(pending, lock, "eager mode is on");
  if (policy == FlushPolicy::AsNeeded && is_due)
    return run_unlocked(pending, lock, "the recording reached its bound");
  if (pending.may_run_ahead()) [[unlikely]]
    run_ahead(pending, lock);
}

// Unlocks, so that the caller frees the old buffer without the mutex.
void swap_contents(Storage& storage, BufferRef& buffer, EngineLock& lock) {
  storage.buffer.swap(buffer);
  storage.symbolic = {};
  storage.error = nullptr;
  own_pending_calls().hold(storage.bytes);
  const bool is_mirrored = storage.mirror != nullptr;
  if (is_mirrored) storage.mirror->is_behind = true;
  lock.unlock();
  if (is_mirrored) reconcile_mirror(storage);
}

}  // namespace

void record(std::shared_ptr<const CallSpec> spec, std::span<const Location> locations,
            std::span<const int64_t> scalars, bool can_fail) {
  if (!mirrors_exist()) [[likely]]
    return record_call(std::move(spec), locations, scalars, can_fail);
  std::vector<Storage*> mirrored;
  for (const Location& each : locations.first(spec->arguments)) {
    if (each.storage != nullptr) reconcile_mirror(*each.storage);
  }
  for (int index = 0; index < spec->arguments && captured == nullptr; ++index) {
    Storage* const storage = spec->tensors[index].written ? locations[index].storage : nullptr;
    if (storage != nullptr && mark_mirror_behind(*storage)) mirrored.push_back(storage);
  }
  record_call(std::move(spec), locations, scalars, can_fail);
  const FlushScope flush_scope({"a NumPy array shares a tensor that was written"});
  for (Storage* const storage : mirrored) contents(*storage);
}

void add_optimization_barrier() {
  const EngineLock lock(engine_mutex());
  if (captured == nullptr) return own_pending_calls().add_barrier();
  is_capture_at_barrier = true;
}

void flush() {
  EngineLock lock(engine_mutex());
  PendingCalls& pending = own_pending_calls();
  if (!pending.is_empty()) run_unlocked(pending, lock, "a sync");
  raise_kept_error(pending);
}

size_t pending_call_count() {
  const EngineLock lock(engine_mutex());
  const PendingCalls& pending = own_pending_calls();
  return captured != nullptr || pending.is_running() ? 0 : pending.size();
}

bool flush_if_quick(int64_t max_bytes) {
  EngineLock lock(engine_mutex());
  PendingCalls& pending = own_pending_calls();
  if (captured != nullptr || flush_policy() == FlushPolicy::Refused) return false;
  if (pending.is_empty()) return true;
  if (!pending.is_quick_to_run(max_bytes)) return false;
  run_unlocked(pending, lock, kValueNeeded);
  return true;
}

uint64_t take_digest() {
  const EngineLock lock(engine_mutex());
  return own_pending_calls().take_digest();
}

std::vector<CallRef>* capture_calls(std::vector<CallRef>* calls) {
  is_capture_at_barrier = false;
  return std::exchange(captured, calls);
}

bool is_capturing() { return captured != nullptr; }

RecipeRef recipe_of(const Storage& storage, int64_t max_bytes) {
  const EngineLock lock(engine_mutex());
  if (storage.error || storage.symbolic || storage.mirror) return nullptr;
  if (!storage.writer) return recipe_for(storage.buffer, storage.bytes);
  const bool is_at_hand = storage.writer->is_own() && !storage.writer->is_running();
  return is_at_hand ? storage.writer->recipe_of(storage, max_bytes) : nullptr;
}

Version version_of(Storage& storage) {
  if (mirrors_exist()) reconcile_mirror(storage);
  EngineLock lock(engine_mutex());
  while (storage.writer && storage.writer->has_started()) {
    run_unlocked(*storage.writer, lock, kValueNeeded);
  }
  if (storage.error) std::rethrow_exception(storage.error);
  return current_version(storage);
}

bool is_symbolic(const Storage& storage) {
  const EngineLock lock(engine_mutex());
  return static_cast<bool>(storage.symbolic);
}

bool is_pending(const Storage& storage) {
  const EngineLock lock(engine_mutex());
  return storage.writer || storage.symbolic;
}

BufferRef contents(Storage& storage) {
  EngineLock lock(engine_mutex());
  while (storage.writer) run_unlocked(*storage.writer, lock, kValueNeeded);
  if (storage.mirror) {
    lock.unlock();
    reconcile_mirror(storage);
    lock.lock();
  }
  if (storage.symbolic) throw_placeholder_read();
  raise_kept_error(own_pending_calls());
  if (storage.error) std::rethrow_exception(storage.error);
  return storage.buffer;
}

void note_view(Storage& storage, const Part& part) {
  const EngineLock lock(engine_mutex());
  PendingCalls* const writer = storage.writer.get();
  if (writer != nullptr && !writer->is_running()) writer->note_view(storage, part);
}

bool run_up_to_remainder(Storage& storage, const Part& part) {
  EngineLock lock(engine_mutex());
  while (storage.writer && !storage.writer->is_remainder()) {
    run_unlocked(*storage.writer, lock, kValueNeeded);
  }
  return storage.writer && storage.writer->has_part(part.footprint, part.offset);
}

bool is_blank(const Storage& storage) {
  const EngineLock lock(engine_mutex());
  return !storage.buffer && !storage.writer && !storage.error && !storage.symbolic &&
         !storage.mirror;
}

void set_contents(Storage& storage, BufferRef buffer) {
  EngineLock lock(engine_mutex());
  while (storage.writer) run_unlocked(*storage.writer, lock, kValueNeeded);
  swap_contents(storage, buffer, lock);
}

bool replace_contents(Storage& storage, const BufferRef& expected, BufferRef buffer) {
  EngineLock lock(engine_mutex());
  if (storage.writer || storage.buffer != expected) return false;
  swap_contents(storage, buffer, lock);
  return true;
}

}  // namespace quickmatch::lazy
