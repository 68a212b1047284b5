// A list of pending calls, and the storages that wait for them.
#pragma once

#include <thread>
#include <utility>

#include "lazy/deferred_product.h"
#include "lazy/flush_policy.h"
#include "lazy/recovery.h"
#include "lazy/run_ahead.h"
#include "lazy/storage.h"
#include "lazy/trace/known_values.h"

namespace quickmatch::lazy {

// While this is on, the calls that this thread flushes run even if nothing refers to their results,
// as a timer needs. Returns the previous setting.
bool compute_unread_results(bool is_on);

// Each thread records into a list of its own, but any thread may run it. While it runs, only the
// running thread touches the trace, and nothing is appended. All functions but run() must be called
// with the engine's mutex held.
class PendingCalls : public std::enable_shared_from_this<PendingCalls> {
 public:
  std::exception_ptr error;             // met by another thread, and kept for the owner
  std::shared_ptr<PendingCalls> inner;  // takes the calls that a host call makes during run()

  bool is_empty() const { return trace_.calls.empty(); }
  size_t size() const { return trace_.calls.size(); }
  bool is_running() const { return runner_ != std::thread::id(); }
  bool is_running_here() const { return runner_ == std::this_thread::get_id(); }
  bool is_own() const { return owner_ == std::this_thread::get_id(); }
  void disown() { owner_ = {}; }

  // Returns whether an automatic flush is due.
  bool append(std::shared_ptr<const CallSpec> spec, std::span<const Location> locations,
              std::span<const int64_t> scalars, int32_t site);
  void add_barrier() { is_at_barrier_ = true; }
  // Counts memory that will stay in use until these calls have run.
  void hold(int64_t bytes) {
    if (!is_empty()) auto_flush_.hold(bytes);
  }
  bool may_run_ahead() const { return !is_running() && ahead_.is_due(trace_); }
  void run_ahead(int threads) { ahead_.start_segment(trace_, targets_, inputs_, threads); }
  bool has_started() const { return is_running() || ahead_.has_started(); }
  bool is_quick_to_run(int64_t max_bytes) const;  // as flush_if_quick has it
  uint64_t take_digest() { return std::exchange(digest_, 0); }

  // These take a storage whose `writer` is this list.
  void forget(const Storage& storage) { targets_[storage.slot] = nullptr; }
  bool has_old_contents(const Storage& storage) const {
    return !is_running() && trace_.slots[storage.slot].buffer;
  }
  // What the storage will hold after the calls so far, which stay pending. None may have run.
  Version version_of(const Storage& storage);
  // The same as a recipe, if there is one with no tensor of more than `max_bytes`.
  RecipeRef recipe_of(const Storage& storage, int64_t max_bytes);
  void note_view(const Storage& storage, const Part& part) { views_.add(storage.slot, part); }

  bool is_remainder() const { return part_.has_value(); }
  bool has_part(const Footprint& footprint, int64_t offset) const {
    return part_ && !is_running() && part_->contains(footprint, offset);
  }

  // Returns the run's first error if this thread owns the list, and otherwise keeps it in `error`.
  // The caller must hold a reference to the list.
  std::exception_ptr run();

 private:
  int32_t new_slot(const Storage& storage);
  int32_t slot_for(Storage& storage, bool writes);
  int32_t slot_with_part(const PendingCalls& remainder);
  Outcome run_calls(const RunOptions& options);
  void leave_remainder(const DeferredProduct& product, const Outcome& outcome);
  void commit(const Outcome& outcome);

  Trace trace_;
  std::vector<Storage*> targets_;  // for each written slot, its storage while that lives
  InputSlots inputs_;
  AutoFlush auto_flush_;
  uint64_t digest_ = 0;
  int64_t first_new_spec_ = 0;  // the lowest id of a spec that was made since the last flush
  bool is_at_barrier_ = false;
  std::thread::id owner_ = std::this_thread::get_id();
  std::thread::id runner_;
  TraceVersions versions_;
  WriteHistory history_;
  Recipes recipes_;
  RunAhead ahead_;
  SmallViews views_;
  std::optional<Part> part_;  // of a remainder: what is computed already
};

}  // namespace quickmatch::lazy
