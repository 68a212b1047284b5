#include "lazy/recovery.h"

#include <llvm/ADT/ScopeExit.h>

#include <algorithm>
#include <utility>

#include "lazy/check_mode.h"
#include "lazy/distributed/collective.h"
#include "lazy/embedder.h"
#include "lazy/executable_cache.h"
#include "lazy/mode.h"
#include "lazy/trace/subtrace.h"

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
  static constexpr size_t kNone = -1;

  // Runs pieces until none is left, or returns why the current one failed.
  std::exception_ptr advance() {
    while (begin_ < calls_.size()) {
      if (must_drop_[begin_]) {
        fail_in_turn();
        continue;
      }
      if (begin_ == suspect_ && suspects_error_) {
        fail(std::exchange(suspects_error_, nullptr), false);
        continue;
      }
      if (begin_ == suspect_) end_ = begin_ + 1;
      const std::vector<size_t> cuts = required_cuts(Calls(calls_).subspan(begin_, end_ - begin_));
      if (!cuts.empty()) end_ = begin_ + cuts.front();
      end_ = std::find(must_drop_.begin() + begin_, must_drop_.begin() + end_, true) -
             must_drop_.begin();
      mark_needed();
      try {
        execute(trace_, Calls(calls_).subspan(begin_, end_ - begin_),
                begin_ == suspect_ ? Route::Fallback : Route::Fastest);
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
        suspects_error_ = calls_[suspect_].spec->runs_once ? failed.cause : nullptr;
      } else if (failed.cause) {
        fail(failed.cause, false);
      } else if (suspect_ != begin_) {
        suspects_error_ = nullptr;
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
    const Drops drops = choose_drops(everything);
    if (!everything) {
      const TracedCall& call = calls_[begin_];
      const std::string when =
          call.site < 0 ? "earlier" : "at " + embedder().describe_line(call.site);
      error = embedder().with_context(
          error, join_text("raised by ", call.spec->name, ", which was recorded ", when,
                           drops.writes > 0 ? "; " + skipped(drops.writes) : ""));
    }
    if (!outcome_.error) outcome_.error = error;
    drop(drops, embedder().shareable(error));
  }

  void fail_in_turn() {
    const Drops drops = choose_drops(false);
    drop(drops, first_failure_);
    if (drops.writes > 0)
      outcome_.error = embedder().with_context(outcome_.error, skipped(drops.writes));
  }

  static std::string skipped(int64_t writes) {
    return join_text(writes,
                     writes == 1 ? " later write was skipped" : " later writes were skipped");
  }

  // The call at `begin_` and those that must not run without it, or else all that are left.
  //
  // Other ranks learn of a failure only at a collective, and run everything before it. So with
  // peers, writes are skipped only from a failed collective on. The first collective that cannot
  // run, and the calls to drop after it, are deferred: they stay in the list marked `must_drop_`.
  // It then fails in its turn, as it does on the other ranks.
  struct Drops {
    std::vector<bool> is_dropped;  // for each call
    size_t first_deferred = kNone;
    int64_t writes = 0;  // of those that are dropped now, to storages that outlive the trace
  };

  Drops choose_drops(bool everything) const {
    const bool skips_writes = !has_peers() || calls_[begin_].spec->collective || everything;
    Drops drops{std::vector<bool>(calls_.size())};
    std::vector<bool> tainted(trace_.slots.size());
    for (size_t index = begin_; index < calls_.size(); ++index) {
      const TracedCall& call = calls_[index];
      bool dropped = everything || index == begin_ || must_drop_[index];
      bool overwrites = false;
      trace_.for_each_tensor(call, [&](const Footprint& footprint, const TensorRef& ref) {
        overwrites |= footprint.written && survives_[ref.slot] && trace_.slots[ref.slot].buffer;
        dropped |= tainted[ref.slot] || (skips_writes && overwrites);
      });
      if (!dropped) continue;
      drops.is_dropped[index] = true;
      if (call.spec->collective && !skips_writes)
        drops.first_deferred = std::min(drops.first_deferred, index);
      const bool is_later = index > begin_ && index < drops.first_deferred;
      drops.writes += overwrites && is_later && !call.spec->collective ? 1 : 0;
      trace_.for_each_tensor(call, [&](const Footprint& footprint, const TensorRef& ref) {
        if (footprint.written) tainted[ref.slot] = true;
      });
    }
    return drops;
  }

  void drop(const Drops& drops, const std::exception_ptr& error) {
    // A storage filled from constants alone, such as an optimizer's new state, keeps that value
    // just as an existing storage keeps its old one.
    std::vector<bool> filled(trace_.slots.size());
    std::vector<TracedCall> kept;
    std::vector<bool> must_drop;
    for (size_t index = begin_; index < calls_.size(); ++index) {
      const TracedCall& call = calls_[index];
      const bool dropped = drops.is_dropped[index];
      const bool goes_now = dropped && index < drops.first_deferred;
      if (goes_now && call.spec->collective) abort_collective(trace_, call, error);
      bool is_fill = true;
      trace_.for_each_tensor(call, [&](const Footprint& footprint, const TensorRef& ref) {
        is_fill &= !footprint.read || filled[ref.slot];
      });
      trace_.for_each_tensor(call, [&](const Footprint& footprint, const TensorRef& ref) {
        if (!footprint.written) return;
        if (!dropped) filled[ref.slot] = is_fill;
        if (goes_now && !trace_.slots[ref.slot].buffer && !filled[ref.slot])
          outcome_.lost[ref.slot] = error;
      });
      if (goes_now) continue;
      kept.push_back(call);
      must_drop.push_back(dropped);
    }
    calls_ = std::move(kept);
    must_drop_ = std::move(must_drop);
    if (!first_failure_) first_failure_ = error;
    begin_ = 0;
    end_ = calls_.size();
    suspect_ = kNone;
    suspects_error_ = nullptr;
  }

  Trace& trace_;
  std::vector<TracedCall> calls_;
  std::vector<bool> must_drop_;  // for each call
  std::exception_ptr first_failure_;
  std::vector<bool> survives_;
  size_t begin_ = 0;  // the current piece
  size_t end_;
  size_t suspect_ = kNone;             // a call to run alone, as a fallback
  std::exception_ptr suspects_error_;  // if it has failed already, and must not run again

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

Outcome run_or_recover(Trace& trace, const RunOptions& options, Progress& progress) {
  // Deferred products know their calls by position, so the list is put back at the end.
  std::optional<std::vector<TracedCall>> whole;
  auto restore = llvm::make_scope_exit([&] {
    if (whole) trace.calls = *std::move(whole);
  });
  const auto expand_the_rest = [&] {
    std::vector<TracedCall> calls = drop_done_calls(trace, progress);
    if (!whole) whole = std::move(calls);
    expand_subtraces(trace);
  };
  const auto hides_a_cut = [](const TracedCall& call) {
    return call.spec->subtrace && (call.spec->runs_once || call.spec->has_barrier);
  };
  std::exception_ptr error;
  try {
    if (mode() == Mode::Check) {
      expand_the_rest();
      return {execute_checked(trace), {}};
    }
    if (std::ranges::any_of(trace.calls, hides_a_cut)) expand_the_rest();
    execute_all(trace, options, progress);
    return {};
  } catch (const std::exception&) {
    error = std::current_exception();
  }
  if (const std::exception_ptr interruption = interruption_in(error)) {
    restore.release();
    drop_done_calls(trace, progress);
    std::rethrow_exception(interruption);
  }
  expand_the_rest();
  track_collectives(trace, {});
  return Recovery(trace).run(error);
}

}  // namespace

Outcome run_trace(Trace& trace, const RunOptions& options, Progress& progress) {
  track_collectives(trace, options);
  Outcome outcome = run_or_recover(trace, options, progress);
  trace.progress.clear();
  return outcome;
}

std::vector<TracedCall> drop_done_calls(Trace& trace, Progress& progress) {
  const auto rest = trace.calls.begin() + std::exchange(progress.done, 0);
  const auto is_collective = [](const TracedCall& call) {
    return call.spec->collective != nullptr;
  };
  const int64_t ended = std::count_if(trace.calls.begin(), rest, is_collective);
  trace.progress.erase(trace.progress.begin(),
                       trace.progress.begin() + std::min(ended, std::ssize(trace.progress)));
  return std::exchange(trace.calls, std::vector(rest, trace.calls.end()));
}

}  // namespace quickmatch::lazy
