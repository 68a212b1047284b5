#include "lazy/recovery.h"

#include <llvm/ADT/ScopeExit.h>

#include <algorithm>
#include <utility>

#include "lazy/check_mode.h"
#include "lazy/collective.h"
#include "lazy/embedder.h"
#include "lazy/executable_cache.h"
#include "lazy/mode.h"
#include "lazy/subtrace.h"

namespace quickmatch::lazy {
namespace {

// Runs the calls in pieces, each as long as possible, to find and skip those that fail.
class Recovery {
 public:
  explicit Recovery(Trace& trace) : trace_(trace), calls_(trace.calls), end_(calls_.size()) {
    for (const Slot& slot : trace.slots) survives_.push_back(slot.needed);
    outcome_.lost.resize(trace.slots.size());
    must_drop_.resize(calls_.size());
  }

  Outcome run(std::exception_ptr error) && {
    while (error) {
      narrow(error);
      error = advance();
    }
    return std::move(outcome_);
  }

 private:
  // Runs pieces until none is left, or returns why the current one failed.
  std::exception_ptr advance() {
    while (begin_ < calls_.size()) {
      if (must_drop_[begin_]) {
        drop_from_here(first_failure_, false);
        continue;
      }
      if (begin_ == suspect_) end_ = begin_ + 1;
      end_ = std::find(must_drop_.begin() + begin_, must_drop_.begin() + end_, true) -
             must_drop_.begin();
      mark_needed();
      try {
        execute(trace_, Calls(calls_).subspan(begin_, end_ - begin_),
                begin_ == suspect_ ? Route::Fallback : Route::Lowered);
      } catch (const std::exception&) {
        return std::current_exception();
      }
      begin_ = std::exchange(end_, calls_.size());
    }
    return nullptr;
  }

  void mark_needed() {
    for (size_t slot = 0; slot < survives_.size(); ++slot) {
      trace_.slots[slot].needed = survives_[slot];
    }
    for (const TracedCall& call : Calls(calls_).subspan(end_)) {
      trace_.for_each_tensor(call, [&](const Footprint&, const TensorRef& ref) {
        trace_.slots[ref.slot].needed = true;
      });
    }
  }

  // Chooses what to run next, now that the current piece has failed.
  void narrow(const std::exception_ptr& error) {
    try {
      std::rethrow_exception(error);
    } catch (const CallFailed& failed) {
      if (failed.position > 0) {
        suspect_ = end_ = begin_ + failed.position;
      } else if (failed.cause) {
        fail(failed.cause, false);
      } else if (suspect_ != begin_) {
        suspect_ = begin_;  // the fallback will raise eager's exception
      } else {
        fail(diagnose(), false);
      }
    } catch (const OutOfMemory&) {
      bisect(error);
    } catch (const std::bad_alloc&) {
      bisect(error);
    } catch (const std::exception&) {
      fail(error, true);
    }
  }

  // The exception for the call at `begin_`, which has only a lowering, and has failed its check.
  std::exception_ptr diagnose() const {
    Trace copy = trace_;
    try {
      execute(copy, Calls(calls_).subspan(begin_, 1), Route::Diagnosis);
    } catch (const CallFailed& failed) {
      if (failed.cause) return failed.cause;
    } catch (const std::exception&) {
      return std::current_exception();
    }
    return std::make_exception_ptr(
        Error(join_text(calls_[begin_].spec->name, " met a bad argument")));
  }

  void bisect(const std::exception_ptr& error) {
    if (end_ - begin_ == 1) return fail(error, false);
    end_ = begin_ + (end_ - begin_) / 2;
  }

  void fail(std::exception_ptr error, bool everything) {
    if (!everything) {
      error = embedder().with_context(error, join_text("raised by ", calls_[begin_].spec->name,
                                                       ", which was recorded earlier"));
    }
    if (!outcome_.error) outcome_.error = error;
    drop_from_here(embedder().shareable(error), everything);
  }

  // Drops the call at `begin_` and those that must not run without it, or else all that are left.
  //
  // Other ranks learn of a failure only at a collective, and run everything before it. So with
  // peers, writes are skipped only from a failed collective on. The first collective that cannot
  // run, and the calls to drop after it, stay in the list marked `must_drop_`. It then fails in its
  // turn, as it does on the other ranks.
  void drop_from_here(const std::exception_ptr& error, bool everything) {
    const bool skips_writes = !has_peers() || calls_[begin_].spec->collective || everything;
    std::vector<bool> tainted(trace_.slots.size());
    // A storage filled from constants alone, such as an optimizer's new state, keeps that value
    // just as an existing storage keeps its old one.
    std::vector<bool> filled(trace_.slots.size());
    std::vector<TracedCall> kept;
    std::vector<bool> must_drop;
    bool is_deferred = false;
    for (size_t index = begin_; index < calls_.size(); ++index) {
      const TracedCall& call = calls_[index];
      bool dropped = everything || index == begin_ || must_drop_[index];
      bool is_fill = true;
      trace_.for_each_tensor(call, [&](const Footprint& footprint, const TensorRef& ref) {
        const bool survivor = survives_[ref.slot] && trace_.slots[ref.slot].buffer;
        dropped |= tainted[ref.slot] || (skips_writes && footprint.written && survivor);
        is_fill &= !footprint.read || filled[ref.slot];
      });
      if (dropped && call.spec->collective) {
        if (skips_writes) abort_collective(trace_, call, error);
        is_deferred = !skips_writes;
      }
      trace_.for_each_tensor(call, [&](const Footprint& footprint, const TensorRef& ref) {
        if (!footprint.written) return;
        if (!dropped) {
          filled[ref.slot] = is_fill;
          return;
        }
        tainted[ref.slot] = true;
        if (!is_deferred && !trace_.slots[ref.slot].buffer && !filled[ref.slot]) {
          outcome_.lost[ref.slot] = error;
        }
      });
      if (dropped && !is_deferred) continue;
      kept.push_back(call);
      must_drop.push_back(dropped);
    }
    calls_ = std::move(kept);
    must_drop_ = std::move(must_drop);
    if (!first_failure_) first_failure_ = error;
    begin_ = 0;
    end_ = calls_.size();
    suspect_ = kNone;
  }

  static constexpr size_t kNone = -1;

  Trace& trace_;
  std::vector<TracedCall> calls_;
  std::vector<bool> must_drop_;  // for each call
  std::exception_ptr first_failure_;
  std::vector<bool> survives_;
  size_t begin_ = 0;  // the current piece
  size_t end_;
  size_t suspect_ = kNone;  // a call to run alone, as a fallback
  Outcome outcome_;
};

// A collective polls while it waits, so an interruption may arrive wrapped in CallFailed.
std::exception_ptr interruption_in(const std::exception_ptr& error) {
  try {
    std::rethrow_exception(error);
  } catch (const Interrupted&) {
    return error;
  } catch (const CallFailed& failed) {
    return failed.cause ? interruption_in(failed.cause) : nullptr;
  } catch (...) {
    return nullptr;
  }
}

Outcome run_or_recover(Trace& trace, const RunOptions& options) {
  size_t done = 0;
  std::exception_ptr error;
  try {
    if (mode() == Mode::Check) {
      expand_subtraces(trace);
      return {execute_checked(trace), {}};
    }
    execute_all(trace, options, done);
    return {};
  } catch (const std::exception&) {
    error = std::current_exception();
  }
  std::vector<TracedCall> rest(trace.calls.begin() + done, trace.calls.end());
  std::swap(trace.calls, rest);
  if (const std::exception_ptr interruption = interruption_in(error))
    std::rethrow_exception(interruption);
  // Deferred products know their calls by position, so the list is put back.
  const auto restore = llvm::make_scope_exit([&] { trace.calls = std::move(rest); });
  expand_subtraces(trace);
  track_collectives(trace, {});
  return Recovery(trace).run(error);
}

}  // namespace

Outcome run_trace(Trace& trace, const RunOptions& options) {
  track_collectives(trace, options);
  Outcome outcome = run_or_recover(trace, options);
  trace.progress.clear();
  return outcome;
}

}  // namespace quickmatch::lazy
