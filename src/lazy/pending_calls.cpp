#include "lazy/pending_calls.h"

#include <ranges>

#include "backend/time_ledger.h"
#include "lazy/distributed/collective.h"
#include "lazy/distributed/overlap.h"
#include "lazy/embedder.h"
#include "lazy/engine_lock.h"
#include "lazy/mode.h"
#include "lazy/trace/profiler_ranges.h"

namespace quickmatch::lazy {
namespace {

thread_local bool computes_unread_results = false;

// Values that later calls read are left alone, so that they fuse as they usually do.
void mark_unread_results_needed(Trace& trace) {
  std::vector<bool> is_read(trace.slots.size());
  for (const TracedCall& call : std::views::reverse(trace.calls)) {
    bool is_used = false;
    trace.for_each_tensor(call, [&](const Footprint& footprint, const TensorRef& ref) {
      is_used |= footprint.written && (is_read[ref.slot] || trace.slots[ref.slot].needed);
    });
    trace.for_each_tensor(call, [&](const Footprint& footprint, const TensorRef& ref) {
      if (footprint.written && !is_used) trace.slots[ref.slot].needed = true;
      if (footprint.read) is_read[ref.slot] = true;
    });
  }
}

// A batch that is drawn from a replay memory has repeats in other places each time. If those shared
// a slot, each batch would be a new graph.
bool is_sample(const CallSpec& spec, const Storage& storage) {
  constexpr int kLongList = 16;
  constexpr int64_t kMaxBytes = int64_t{256} << 10;  // a second slot keeps a buffer from donation
  return spec.arguments >= kLongList && !spec.subtrace && !spec.loop_body && !storage.writer &&
         storage.bytes <= kMaxBytes;
}

}  // namespace

bool compute_unread_results(bool is_on) { return std::exchange(computes_unread_results, is_on); }

bool PendingCalls::append(std::shared_ptr<const CallSpec> spec, std::span<const Location> locations,
                          std::span<const int64_t> scalars, int32_t site) {
  ShortVector<TensorRef, 8> refs;  // finding a slot may itself append a call
  for (size_t index = 0; index < locations.size(); ++index) {
    const auto [storage, offset] = locations[index];
    const bool writes = spec->tensors[index].written;
    int32_t slot = -1;
    if (storage != nullptr) {
      slot =
          !writes && is_sample(*spec, *storage) ? new_slot(*storage) : slot_for(*storage, writes);
    }
    refs.push_back({slot, offset});
  }
  const int64_t calls = spec->subtrace ? std::ssize(spec->subtrace->calls) : 1;
  const bool is_due = auto_flush_.is_due_after(spec->hash, calls);
  digest_ = digest_ * 0x9e3779b97f4a7c15 + spec->hash;
  trace_.append(std::move(spec), refs, scalars, site);
  trace_.calls.back().follows_barrier = std::exchange(is_at_barrier_, false);
  trace_.calls.back().range = current_range();
  return is_due;
}

bool PendingCalls::is_quick_to_run(int64_t max_bytes) const {
  if (has_started()) return false;
  for (const TracedCall& call : std::views::reverse(trace_.calls)) {
    for (const Footprint& footprint : call.spec->tensors) max_bytes -= footprint.bytes;
    if (max_bytes < 0 || call.spec->id >= first_new_spec_ || call.spec->collective) return false;
  }
  return true;
}

int32_t PendingCalls::new_slot(const Storage& storage) {
  trace_.slots.push_back({storage.buffer, storage.bytes, false, storage.borrowed});
  targets_.push_back(nullptr);
  return static_cast<int32_t>(trace_.slots.size()) - 1;
}

// Buffers are immutable, so a slot that is only read needs no link to its storage.
int32_t PendingCalls::slot_for(Storage& storage, bool writes) {
  if (storage.writer)
    return storage.writer.get() == this ? storage.slot : slot_with_part(*storage.writer);
  auto slot = static_cast<int32_t>(trace_.slots.size());
  if (storage.buffer) slot = inputs_.try_emplace(storage.buffer.get(), slot).first->second;
  if (slot == std::ssize(trace_.slots)) new_slot(storage);
  if (writes) {
    targets_[slot] = &storage;
    if (storage.buffer) inputs_.erase(storage.buffer.get());
    storage.buffer.reset();
    storage.error = nullptr;
    storage.symbolic = {};
    storage.writer = shared_from_this();
    storage.slot = slot;
  }
  return slot;
}

// A new slot that holds a remainder's computed part at its usual offset, and zeros elsewhere.
int32_t PendingCalls::slot_with_part(const PendingCalls& remainder) {
  const auto slot = static_cast<int32_t>(trace_.slots.size());
  trace_.slots.insert(trace_.slots.end(), remainder.trace_.slots.begin(),
                      remainder.trace_.slots.begin() + 2);
  targets_.resize(trace_.slots.size());
  add_patch(trace_, slot, slot + 1, *remainder.part_);
  return slot;
}

Version PendingCalls::version_of(const Storage& storage) {
  ahead_.start_no_more();
  return versions_.of_slot(trace_, storage.slot);
}

RecipeRef PendingCalls::recipe_of(const Storage& storage, int64_t max_bytes) {
  history_.extend(trace_);
  return recipes_.find(trace_, history_, storage.slot, history_.last_write(storage.slot), max_bytes,
                       [&](int32_t slot) -> RecipeRef {
                         if (ahead_.holds(slot)) return nullptr;
                         return recipe_for(trace_.slots[slot].buffer, trace_.slots[slot].bytes);
                       });
}

std::exception_ptr PendingCalls::run() {
  const Charge charge(Activity::Planning);
  const BlockingScope blocking;
  EngineLock lock(engine_mutex());
  require(!is_running_here(),
          "an operator or signal handler used a device tensor that is still being computed");
  engine_changed().wait(lock, [&] { return !is_running(); });
  if (trace_.calls.empty()) return nullptr;
  runner_ = std::this_thread::get_id();
  for (size_t slot = 0; slot < targets_.size(); ++slot) {
    const Storage* const target = targets_[slot];
    trace_.slots[slot].needed = target != nullptr;
    if (target != nullptr && target->epilogue) [[unlikely]]
      trace_.append(target->epilogue, {TensorRef{static_cast<int32_t>(slot), 0}});
  }
  if (computes_unread_results) mark_unread_results_needed(trace_);
  if (has_peers() && !ahead_.has_started() && trace_.progress.empty()) overlap_collectives(trace_);
  std::vector<DeferredProduct> products;
  if ((mode() == Mode::Compile || mode() == Mode::Strict) && !ahead_.has_started())
    products = views_.defer_products(trace_);
  targets_.resize(trace_.slots.size());
  versions_.clear();  // these would keep buffers from being donated
  recipes_ = {};
  history_ = {};
  // Freeing a CPU tensor's memory may take the interpreter's lock, so keep it until we have
  // unlocked.
  std::vector<BufferRef> borrowed;
  for (const Slot& slot : trace_.slots) {
    if (slot.borrowed) borrowed.push_back(slot.buffer);
  }
  lock.unlock();

  const auto stop_running = [&] {
    lock.lock();
    runner_ = {};
    engine_changed().notify_all();
  };
  std::exception_ptr interruption;
  Outcome outcome;
  try {
    outcome = run_calls(interruptible(interruption));
  } catch (...) {
    stop_running();
    inputs_.clear();  // the calls that did run may have freed some of those buffers
    targets_.resize(trace_.slots.size());
    if (interruption) std::rethrow_exception(interruption);
    throw;
  }
  const bool is_own = this->is_own();
  std::exception_ptr for_owner =
      outcome.error && (!is_own || interruption) ? embedder().shareable(outcome.error) : nullptr;
  stop_running();
  for (const DeferredProduct& each : products) leave_remainder(each, outcome);
  commit(outcome);
  if (!error) error = std::move(for_owner);
  lock.unlock();
  if (interruption) std::rethrow_exception(interruption);
  return is_own ? outcome.error : nullptr;
}

Outcome PendingCalls::run_calls(const RunOptions& options) {
  // The threads that ran ahead are awake, and OpenMP's would compete with them in the next step.
  const WorkerPool::Scope threads(ahead_.has_started() ? ahead_.pool() : nullptr);
  Progress progress;
  try {
    ahead_.finish(trace_, options, progress);
  } catch (const Interrupted&) {
    drop_done_calls(trace_, progress);
    throw;
  }
  Outcome outcome = run_trace(trace_, options, progress);
  if (progress.cuts) ahead_.expect(*std::move(progress.cuts));
  return outcome;
}

void PendingCalls::leave_remainder(const DeferredProduct& product, const Outcome& outcome) {
  Storage* const storage = std::exchange(targets_[product.slot], nullptr);
  if (storage == nullptr) return;
  storage->writer.reset();
  if (!outcome.lost.empty()) storage->error = outcome.lost[product.part_slot];
  if (storage->error) return;
  PendingCalls& rest = *(storage->writer = std::make_shared<PendingCalls>());
  rest.trace_ = remainder_of(trace_, product);
  rest.targets_.resize(rest.trace_.slots.size());
  rest.targets_[storage->slot = 0] = storage;
  rest.part_ = product.part;
  rest.disown();
}

void PendingCalls::commit(const Outcome& outcome) {
  for (size_t slot = 0; slot < targets_.size(); ++slot) {
    Storage* const storage = targets_[slot];
    if (storage == nullptr) continue;
    storage->writer.reset();
    if (!outcome.lost.empty()) storage->error = outcome.lost[slot];
    if (!storage->error) storage->buffer = std::move(trace_.slots[slot].buffer);
  }
  trace_.slots.clear();
  trace_.calls.clear();
  trace_.refs.clear();
  trace_.scalars.clear();
  targets_.clear();
  inputs_.clear();
  views_.clear();
  auto_flush_.restart();
  first_new_spec_ = new_spec_id();
}

}  // namespace quickmatch::lazy
