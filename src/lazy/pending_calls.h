// A list of pending calls, and the storages that wait for it.
#pragma once

#include <llvm/ADT/DenseMap.h>

#include <map>
#include <thread>

#include "lazy/deferred_product.h"
#include "lazy/flush_policy.h"
#include "lazy/storage.h"

namespace quickmatch::bridge {

struct Outcome;

// Any thread may run a tape. While one does, the trace is its alone, and nobody records. All but
// run() must be called with the device's mutex held.
class Tape : public std::enable_shared_from_this<Tape> {
 public:
  std::exception_ptr error;     // that another thread met, kept for the owner
  std::shared_ptr<Tape> inner;  // for the calls that a custom operator makes while this one runs

  bool is_empty() const { return trace_.steps.empty(); }
  bool is_running() const { return runner_ != std::thread::id(); }
  bool is_running_here() const { return runner_ == std::this_thread::get_id(); }
  bool is_own() const { return owner_ == std::this_thread::get_id(); }
  void disown() { owner_ = {}; }

  // Returns whether the tape has become long enough to run.
  bool append(std::shared_ptr<const Recipe> recipe, std::span<const Location> locations,
              std::span<const int64_t> scalars, int32_t site);
  // Counts memory that will stay in use until the tape has run.
  void hold(int64_t bytes) {
    if (!is_empty()) cutter_.hold(bytes);
  }
  uint64_t take_digest() { return std::exchange(digest_, 0); }

  // These are about a storage that waits for this tape.
  void forget(const Storage& storage) { targets_[storage.slot] = nullptr; }
  bool has_old_contents(const Storage& storage) const {
    return !is_running() && trace_.slots[storage.slot].buffer;
  }
  // What it will hold after the steps so far. They stay on the tape.
  Version version_of(const Storage& storage);
  void note_view(const Storage& storage, const Part& part);

  bool is_remainder() const { return part_.has_value(); }
  bool has_part(const Footprint& footprint, int64_t offset) const {
    return part_ && !is_running() && part_->contains(footprint, offset);
  }

  // Returns the first error of the run. The caller holds a reference to this tape.
  std::exception_ptr run();

 private:
  int32_t slot_for(Storage& storage, bool writes);
  int32_t stand_in(const Tape& remainder);
  void derive_step(size_t position);
  std::vector<PutOff> put_off_products();
  void leave_remainder(const PutOff& put_off, const Outcome& outcome);
  void commit(const Outcome& outcome);

  Trace trace_;
  std::vector<Storage*> targets_;  // for each slot that is written, its storage while that lives
  llvm::DenseMap<const Buffer*, int32_t> inputs_;
  Cutter cutter_;
  uint64_t digest_ = 0;
  std::thread::id owner_ = std::this_thread::get_id();
  std::thread::id runner_;
  std::vector<Version> versions_;  // of the slots, made only when a dump or a symbolic call asks
  size_t steps_derived_ = 0;
  std::map<int32_t, std::optional<Part>> views_;  // the one small view of each slot
  std::optional<Part> part_;                      // that a remainder has already
};

}  // namespace quickmatch::bridge
