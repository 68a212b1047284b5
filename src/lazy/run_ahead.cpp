#include "lazy/run_ahead.h"

#include <llvm/ADT/ScopeExit.h>

#include <deque>
#include <system_error>

#include "lazy/engine_lock.h"
#include "lazy/executable_cache.h"

namespace quickmatch::lazy {

// The recording thread only appends jobs. The rest belongs to the pool until its jobs have ended.
struct RunAhead::Shared {
  struct Job {
    Segment segment;
    std::vector<std::pair<int32_t, BufferRef>> buffers;  // of the slots that no earlier job had
    size_t slot_count = 0;
  };

  void take_buffers(Job& job) {
    slots.resize(std::max(slots.size(), job.slot_count));
    for (auto& [slot, buffer] : std::exchange(job.buffers, {}))
      slots[slot].buffer = std::move(buffer);
  }

  void run(Job& job) {
    const BlockingScope blocking;  // a fork must not find a segment half done
    const auto stop_if_cancelled = [&] { require(!is_cancelled, "the segment was cancelled"); };
    try {
      take_buffers(job);
      stop_if_cancelled();
      execute_segment(job.segment, slots, {stop_if_cancelled}, progress);
      job.segment = {};
    } catch (const std::exception&) {
      is_cancelled = true;
    }
  }

  std::deque<Job> jobs;
  std::vector<Slot> slots;
  Progress progress;
  std::atomic<bool> is_cancelled = false;
};

// A segment waits until the next one is recorded. By then the program has dropped its temporaries.
bool RunAhead::is_due(const Trace& trace) const {
  const std::vector<size_t>& cuts = expected_.positions;
  return !is_stopped_ && segments_ + 1 < cuts.size() && trace.calls.size() > cuts[segments_ + 1];
}

// A host call could need the recording thread's state, and freeing borrowed memory its interpreter.
bool RunAhead::is_as_expected(const Trace& trace, size_t end) const {
  bool fits = true;
  for (size_t position = segments_ == 0 ? 0 : expected_.positions[segments_ - 1]; position < end;
       ++position) {
    const TracedCall& call = trace.calls[position];
    const int64_t spec = expected_.steady_specs[position];
    fits = fits && (spec == 0 || spec == call.spec->id) && uses_body(*call.spec, Route::Fastest) &&
           !call.follows_barrier;
    trace.for_each_tensor(call, [&](const Footprint& /*footprint*/, const TensorRef& ref) {
      fits &= !trace.slots[ref.slot].borrowed;
    });
  }
  return fits;
}

bool RunAhead::has_pool(int threads) {
  if (threads < 2) return false;
  if (pool() != nullptr && pool_->size() == threads) return true;
  if (has_started()) return false;
  try {
    pool_.emplace(threads);
  } catch (const std::system_error&) {
    return false;  // the process may start no more threads
  }
  return true;
}

void RunAhead::start_segment(Trace& trace, std::span<Storage* const> targets, InputSlots& inputs,
                             int threads) {
  const size_t begin = segments_ == 0 ? 0 : expected_.positions[segments_ - 1];
  const size_t end = expected_.positions[segments_];
  if (!is_as_expected(trace, end) || !has_pool(threads)) return start_no_more();
  ++segments_;

  slots_.resize(trace.slots.size());
  for (; calls_seen_ < trace.calls.size(); ++calls_seen_) {
    trace.for_each_tensor(trace.calls[calls_seen_],
                          [&](const Footprint& footprint, const TensorRef& ref) {
                            slots_[ref.slot].last_use = calls_seen_;
                            slots_[ref.slot].is_written |= footprint.written;
                          });
  }
  // Calls that are yet to come can reach a slot only through a storage that is alive now.
  const auto is_needed = [&](int32_t slot) {
    const SlotUse& use = slots_[slot];
    if (use.last_use >= end) return true;
    if (use.is_written) return targets[slot] != nullptr;
    const BufferRef& buffer = trace.slots[slot].buffer;
    if (use.is_held || buffer.use_count() != 1) return true;
    inputs.erase(buffer.get());
    return false;
  };

  if (!shared_) shared_ = std::make_shared<Shared>();
  Shared::Job& job = shared_->jobs.emplace_back(cut_out(trace, begin, end, is_needed, renamed_));
  job.slot_count = trace.slots.size();
  for (const int32_t slot : job.segment.originals) {
    if (!std::exchange(slots_[slot].is_held, true))
      job.buffers.emplace_back(slot, std::move(trace.slots[slot].buffer));
  }
  for (size_t position = begin; position < end; ++position) {
    if (expected_.steady_specs[position] == 0) trace.calls[position].spec->is_transient() = true;
  }
  pool_->post([shared = shared_, &job] { shared->run(job); });
}

void RunAhead::finish(Trace& trace, const RunOptions& options, Progress& progress) {
  const auto restart = llvm::make_scope_exit([&] {
    if (shared_) {
      shared_->is_cancelled = true;
      pool_->finish_jobs({});
      for (Shared::Job& job : shared_->jobs) shared_->take_buffers(job);
      for (int32_t slot = 0; slot < std::ssize(slots_); ++slot) {
        if (holds(slot)) trace.slots[slot].buffer = std::move(shared_->slots[slot].buffer);
      }
      progress = std::move(shared_->progress);
    }
    shared_.reset();
    slots_.clear();
    calls_seen_ = segments_ = 0;
    is_stopped_ = false;
  });
  if (shared_) pool_->finish_jobs(options.poll);
}

}  // namespace quickmatch::lazy
