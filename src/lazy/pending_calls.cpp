#include "lazy/pending_calls.h"

#include "bridge/device/process.h"
#include "lazy/mode.h"
#include "lazy/recovery.h"

namespace quickmatch::bridge {

bool Tape::append(std::shared_ptr<const Recipe> recipe, std::span<const Location> locations,
                  std::span<const int64_t> scalars, int32_t site) {
  llvm::SmallVector<Access, 8> accesses;  // finding a slot may add a step
  for (size_t index = 0; index < locations.size(); ++index) {
    const auto [storage, offset] = locations[index];
    const bool writes = recipe->tensors[index].written;
    accesses.push_back({storage != nullptr ? slot_for(*storage, writes) : -1, offset});
  }
  const int64_t calls = recipe->inner ? std::ssize(recipe->inner->steps) : 1;
  const bool is_long = cutter_.cuts_after(recipe->hash, calls);
  digest_ = digest_ * 0x9e3779b97f4a7c15 + recipe->hash;
  trace_.append(std::move(recipe), accesses, scalars, site);
  return is_long;
}

// A buffer never changes, so a slot that is only read needs no tie to its storage.
int32_t Tape::slot_for(Storage& storage, bool writes) {
  if (storage.writer)
    return storage.writer.get() == this ? storage.slot : stand_in(*storage.writer);
  auto slot = static_cast<int32_t>(trace_.slots.size());
  if (storage.buffer) slot = inputs_.try_emplace(storage.buffer.get(), slot).first->second;
  if (slot == std::ssize(trace_.slots)) {
    trace_.slots.push_back({storage.buffer, storage.bytes, false, storage.borrowed});
    targets_.push_back(nullptr);
  }
  if (writes) {
    targets_[slot] = &storage;
    storage.buffer.reset();
    storage.error = nullptr;
    storage.symbolic = {};
    storage.writer = shared_from_this();
    storage.slot = slot;
  }
  return slot;
}

// A new slot that has a remainder's part in its place, and nothing else.
int32_t Tape::stand_in(const Tape& remainder) {
  const auto slot = static_cast<int32_t>(trace_.slots.size());
  trace_.slots.insert(trace_.slots.end(), remainder.trace_.slots.begin(),
                      remainder.trace_.slots.begin() + 2);
  targets_.resize(trace_.slots.size());
  add_patch(trace_, slot, slot + 1, *remainder.part_);
  return slot;
}

// A slot that is viewed in several places is computed whole.
void Tape::note_view(const Storage& storage, const Part& part) {
  std::optional<Part>& first = views_.try_emplace(storage.slot, part).first->second;
  if (first && !first->contains(part.footprint, part.offset)) first.reset();
}

Version Tape::version_of(const Storage& storage) {
  for (const Slot& each : std::span(trace_.slots).subspan(versions_.size())) {
    versions_.push_back(first_version(each.buffer, each.bytes));
  }
  for (; steps_derived_ < trace_.steps.size(); ++steps_derived_) derive_step(steps_derived_);
  return versions_[storage.slot];
}

void Tape::derive_step(size_t position) {
  const Step& step = trace_.steps[position];
  std::vector<SymbolicAccess> accesses;
  for (const auto [slot, offset] : trace_.accesses_of(step)) {
    accesses.push_back({slot >= 0 ? &versions_[slot] : nullptr, offset});
  }
  derive(step.recipe, accesses, trace_.scalars_of(position), step.site);
}

std::exception_ptr Tape::run() {
  const Busy busy;
  DeviceLock lock(device_mutex());
  require(!is_running_here(),
          "an operator or signal handler used a device tensor that is still being computed");
  device_changed().wait(lock, [&] { return !is_running(); });
  if (trace_.steps.empty()) return nullptr;
  runner_ = std::this_thread::get_id();
  for (size_t slot = 0; slot < targets_.size(); ++slot) {
    trace_.slots[slot].needed = targets_[slot] != nullptr;
  }
  const std::vector<PutOff> parts = put_off_products();
  versions_.clear();  // they would keep buffers from being donated
  steps_derived_ = 0;
  // Letting go of a CPU tensor's memory may take the interpreter's lock, so it waits for ours.
  std::vector<BufferRef> lent;
  for (const Slot& slot : trace_.slots) {
    if (slot.borrowed) lent.push_back(slot.buffer);
  }
  lock.unlock();

  const auto stop_running = [&] {
    lock.lock();
    runner_ = {};
    device_changed().notify_all();
  };
  Outcome outcome;
  try {
    outcome = run_trace(trace_, interruptible());
  } catch (const Interrupted& interrupted) {
    stop_running();
    std::rethrow_exception(interrupted.cause);
  } catch (...) {
    stop_running();
    throw;
  }
  const bool is_own = this->is_own();
  std::exception_ptr for_owner = outcome.error && !is_own ? durable(outcome.error) : nullptr;
  stop_running();
  for (const PutOff& each : parts) leave_remainder(each, outcome);
  commit(outcome);
  if (!error) error = std::move(for_owner);
  lock.unlock();
  return is_own ? outcome.error : nullptr;
}

std::vector<PutOff> Tape::put_off_products() {
  std::vector<PutOff> parts;
  if (mode() != Mode::Compile && mode() != Mode::Strict) return parts;
  for (const auto& [slot, part] : views_) {
    if (!part || targets_[slot] == nullptr) continue;
    if (std::optional<PutOff> each = put_off(trace_, slot, *part))
      parts.push_back(*std::move(each));
  }
  targets_.resize(trace_.slots.size());
  return parts;
}

void Tape::leave_remainder(const PutOff& put_off, const Outcome& outcome) {
  Storage* const storage = std::exchange(targets_[put_off.slot], nullptr);
  if (storage == nullptr) return;
  storage->writer.reset();
  if (!outcome.lost.empty()) storage->error = outcome.lost[put_off.part_slot];
  if (storage->error) return;
  Tape& rest = *(storage->writer = std::make_shared<Tape>());
  rest.trace_ = remainder_of(trace_, put_off);
  rest.targets_.resize(rest.trace_.slots.size());
  rest.targets_[storage->slot = 0] = storage;
  rest.part_ = put_off.part;
  rest.disown();
}

void Tape::commit(const Outcome& outcome) {
  for (size_t slot = 0; slot < targets_.size(); ++slot) {
    Storage* const storage = targets_[slot];
    if (storage == nullptr) continue;
    storage->writer.reset();
    if (!outcome.lost.empty()) storage->error = outcome.lost[slot];
    if (!storage->error) storage->buffer = std::move(trace_.slots[slot].buffer);
  }
  trace_.slots.clear();
  trace_.steps.clear();
  trace_.accesses.clear();
  trace_.scalars.clear();
  targets_.clear();
  inputs_.clear();
  views_.clear();
  cutter_.restart();
}

}  // namespace quickmatch::bridge
