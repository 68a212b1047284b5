#include "lazy/scheduler.h"

#include <unordered_map>

#include "bridge/device/process.h"
#include "lazy/observer.h"
#include "lazy/pending_calls.h"

namespace quickmatch::bridge {
namespace {

thread_local std::vector<CallRef>* captured = nullptr;

// When its thread ends, a tape lives on for as long as a storage waits for it.
struct ThreadTape {
  std::shared_ptr<Tape> tape = std::make_shared<Tape>();

  ~ThreadTape() {
    const DeviceLock lock(device_mutex());
    for (Tape* each = tape.get(); each != nullptr; each = each->inner.get()) each->disown();
  }
};

// Call with the device's mutex held.
Tape& own_tape() {
  thread_local const ThreadTape own;
  Tape* tape = own.tape.get();
  while (tape->is_running_here()) {
    if (!tape->inner) tape->inner = std::make_shared<Tape>();
    tape = tape->inner.get();
  }
  return *tape;
}

void run_unlocked(Tape& tape, DeviceLock& lock, std::string_view why) {
  const std::string_view foreign =
      tape.is_remainder() ? "more was read of a product than the view that had been computed"
                          : "a value was pending on another thread";
  const Because because({tape.is_own() ? why : foreign});
  if (tape.is_own() && !tape.is_running()) require_cut_allowed(Because::current());
  const std::shared_ptr<Tape> held = tape.shared_from_this();
  lock.unlock();
  if (const std::exception_ptr error = tape.run()) std::rethrow_exception(error);
  lock.lock();
}

void raise_kept_error(Tape& tape) {
  if (tape.error) std::rethrow_exception(std::exchange(tape.error, nullptr));
}

// Another tape that must run before `tape` can take a call on these tensors.
Tape* blocker(Tape& tape, const Recipe& recipe, std::span<const Location> locations) {
  if (tape.is_running()) return &tape;
  for (size_t index = 0; index < locations.size(); ++index) {
    const auto [storage, offset] = locations[index];
    Tape* const writer = storage == nullptr ? nullptr : storage->writer.get();
    if (writer == nullptr || writer == &tape) continue;
    if (!writer->has_part(recipe.tensors[index], offset)) return writer;
  }
  return nullptr;
}

constexpr std::string_view kValueNeeded = "a value was read on the host";

// Raises the error of any storage whose contents the call needs. Returns whether one is symbolic.
bool inspect_arguments(const Recipe& recipe, std::span<const Location> locations) {
  bool is_symbolic = false;
  for (int index = 0; index < recipe.arguments; ++index) {
    const Storage* const storage = locations[index].storage;
    if (storage == nullptr || (!storage->error && !storage->symbolic)) continue;
    const Footprint& footprint = recipe.tensors[index];
    if (storage->error && uses_contents(footprint, storage->bytes)) {
      std::rethrow_exception(storage->error);
    }
    is_symbolic |= storage->symbolic && uses_contents(footprint, storage->bytes);
  }
  return is_symbolic;
}

// Its writer, if it has one, is not running.
Version current_version(const Storage& storage) {
  if (storage.symbolic) return storage.symbolic;
  if (storage.writer) return storage.writer->version_of(storage);
  return first_version(storage.buffer, storage.bytes);
}

void record_symbolic(std::shared_ptr<const Recipe> recipe, std::span<const Location> locations,
                     std::span<const int64_t> scalars, int32_t site) {
  std::unordered_map<Storage*, Version> versions;
  std::vector<SymbolicAccess> accesses;
  for (size_t index = 0; index < locations.size(); ++index) {
    const auto [storage, offset] = locations[index];
    accesses.push_back({nullptr, offset});
    if (storage == nullptr) continue;
    const bool is_foreign = storage->writer || (storage->buffer && recipe->tensors[index].written);
    require(captured == nullptr || !is_foreign, recipe->name,
            " cannot be replayed: it writes to, or waits for, a tensor that is not an input");
    accesses.back().version =
        &versions.try_emplace(storage, current_version(*storage)).first->second;
  }
  const CallRef call = derive(std::move(recipe), accesses, scalars, site);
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

}  // namespace

void record(std::shared_ptr<const Recipe> recipe, std::span<const Location> locations,
            std::span<const int64_t> scalars) {
  const int32_t site = current_site();
  DeviceLock lock(device_mutex());
  Tape& tape = own_tape();
  while (Tape* const other = blocker(tape, *recipe, locations))
    run_unlocked(*other, lock, kValueNeeded);
  raise_kept_error(tape);
  if (inspect_arguments(*recipe, locations) || captured != nullptr) [[unlikely]] {
    return record_symbolic(std::move(recipe), locations, scalars, site);
  }

  const bool is_long = tape.append(std::move(recipe), locations, scalars, site);
  const Cuts policy = cuts();
  if (policy == Cuts::AfterEachCall) return run_unlocked(tape, lock, "eager mode is on");
  if (policy == Cuts::AsNeeded && is_long)
    run_unlocked(tape, lock, "the recording reached its bound");
}

void flush() {
  DeviceLock lock(device_mutex());
  Tape& tape = own_tape();
  if (!tape.is_empty()) run_unlocked(tape, lock, "a sync");
  raise_kept_error(tape);
}

uint64_t take_digest() {
  const DeviceLock lock(device_mutex());
  return own_tape().take_digest();
}

std::vector<CallRef>* capture_calls(std::vector<CallRef>* calls) {
  return std::exchange(captured, calls);
}

bool is_capturing() { return captured != nullptr; }

Version version_of(Storage& storage) {
  DeviceLock lock(device_mutex());
  while (storage.writer && storage.writer->is_running()) {
    run_unlocked(*storage.writer, lock, kValueNeeded);
  }
  if (storage.error) std::rethrow_exception(storage.error);
  return current_version(storage);
}

bool is_symbolic(const Storage& storage) {
  const DeviceLock lock(device_mutex());
  return static_cast<bool>(storage.symbolic);
}

bool is_pending(const Storage& storage) {
  const DeviceLock lock(device_mutex());
  return storage.writer || storage.symbolic;
}

BufferRef contents(Storage& storage) {
  DeviceLock lock(device_mutex());
  while (storage.writer) run_unlocked(*storage.writer, lock, kValueNeeded);
  if (storage.symbolic) refuse_to_read_placeholder();
  raise_kept_error(own_tape());
  if (storage.error) std::rethrow_exception(storage.error);
  return storage.buffer;
}

void note_view(Storage& storage, const Part& part) {
  const DeviceLock lock(device_mutex());
  Tape* const writer = storage.writer.get();
  if (writer != nullptr && !writer->is_running()) writer->note_view(storage, part);
}

bool run_up_to_remainder(Storage& storage, const Part& part) {
  DeviceLock lock(device_mutex());
  while (storage.writer && !storage.writer->is_remainder()) {
    run_unlocked(*storage.writer, lock, kValueNeeded);
  }
  return storage.writer && storage.writer->has_part(part.footprint, part.offset);
}

bool is_blank(const Storage& storage) {
  const DeviceLock lock(device_mutex());
  return !storage.buffer && !storage.writer && !storage.error && !storage.symbolic;
}

void set_contents(Storage& storage, BufferRef buffer) {
  DeviceLock lock(device_mutex());
  while (storage.writer) run_unlocked(*storage.writer, lock, kValueNeeded);
  storage.buffer.swap(buffer);  // the old one goes after the lock
  storage.symbolic = {};
  storage.error = nullptr;
  own_tape().hold(storage.bytes);
}

}  // namespace quickmatch::bridge
