#include "lazy/recovery.h"

#include <c10/util/Exception.h>

#include <algorithm>

#include "bridge/distributed/collective.h"
#include "lazy/check_mode.h"
#include "lazy/executable_cache.h"
#include "lazy/mode.h"
#include "lazy/subtrace.h"

namespace quickmatch::bridge {
namespace {

// Turns the engine's exceptions into PyTorch's, and says which call `error` belongs to.
std::exception_ptr attributed(const std::exception_ptr& error, std::string_view name) {
  const std::string context = join_text("raised by ", name, ", which was recorded earlier");
  try {
    std::rethrow_exception(error);
  } catch (c10::Error& eager) {
    eager.add_context(context);
  } catch (const OutOfMemory& ours) {
    return std::make_exception_ptr(
        c10::OutOfMemoryError(join_text(ours.what(), " (", context, ")"), nullptr));
  } catch (const std::bad_alloc&) {
    return std::make_exception_ptr(c10::OutOfMemoryError("out of memory, " + context, nullptr));
  } catch (const std::exception&) {
    return error;
  }
  return error;
}

// Runs the steps in pieces, each as long as can be, to find and pass those that fail.
class Recovery {
 public:
  explicit Recovery(Trace& trace) : trace_(trace), steps_(trace.steps), end_(steps_.size()) {
    for (const Slot& slot : trace.slots) survives_.push_back(slot.needed);
    outcome_.lost.resize(trace.slots.size());
    doomed_.resize(steps_.size());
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
    while (begin_ < steps_.size()) {
      if (doomed_[begin_]) {
        drop_from_here(doom_, false);
        continue;
      }
      if (begin_ == suspect_) end_ = begin_ + 1;
      end_ = std::find(doomed_.begin() + begin_, doomed_.begin() + end_, true) - doomed_.begin();
      mark_needed();
      try {
        execute(trace_, Steps(steps_).subspan(begin_, end_ - begin_),
                begin_ == suspect_ ? Route::Library : Route::Lowered);
      } catch (const std::exception&) {
        return std::current_exception();
      }
      begin_ = std::exchange(end_, steps_.size());
    }
    return nullptr;
  }

  void mark_needed() {
    for (size_t slot = 0; slot < survives_.size(); ++slot) {
      trace_.slots[slot].needed = survives_[slot];
    }
    for (const Step& step : Steps(steps_).subspan(end_)) {
      trace_.for_each_access(step, [&](const Footprint&, const Access& access) {
        trace_.slots[access.slot].needed = true;
      });
    }
  }

  // Chooses what to run next, now that the current piece has failed.
  void narrow(const std::exception_ptr& error) {
    try {
      std::rethrow_exception(error);
    } catch (const StepFailed& failed) {
      if (failed.position > 0) {
        suspect_ = end_ = begin_ + failed.position;
      } else if (failed.cause) {
        give_up(failed.cause, false);
      } else if (suspect_ != begin_) {
        suspect_ = begin_;  // PyTorch's own kernel will say what is wrong
      } else {
        const std::string what = join_text(steps_[begin_].recipe->name, " met a bad argument");
        give_up(std::make_exception_ptr(Error(what)), false);
      }
    } catch (const OutOfMemory&) {
      halve(error);
    } catch (const std::bad_alloc&) {
      halve(error);
    } catch (const std::exception&) {
      give_up(error, true);
    }
  }

  void halve(const std::exception_ptr& error) {
    if (end_ - begin_ == 1) return give_up(error, false);
    end_ = begin_ + (end_ - begin_) / 2;
  }

  void give_up(std::exception_ptr error, bool everything) {
    if (!everything) error = attributed(error, steps_[begin_].recipe->name);
    if (!outcome_.error) outcome_.error = error;
    drop_from_here(durable(error), everything);
  }

  // Drops the step at `begin_` and those that must not run without it, or else all that are left.
  //
  // Other ranks learn of a failure only at a collective, and run all that comes before. So among
  // peers, writes are skipped only from a failed collective on. The first one that cannot run
  // stays, doomed, with all the steps after it, and fails in its turn as it does on the others.
  void drop_from_here(const std::exception_ptr& error, bool everything) {
    const bool skips_writes = !has_peers() || steps_[begin_].recipe->collective || everything;
    std::vector<bool> tainted(trace_.slots.size());
    // A storage made from constants alone, such as an optimizer's new state, is as good as an old
    // one.
    std::vector<bool> filled(trace_.slots.size());
    std::vector<Step> kept;
    std::vector<bool> doomed;
    bool is_deferred = false;
    for (size_t index = begin_; index < steps_.size(); ++index) {
      const Step& step = steps_[index];
      bool dropped = everything || index == begin_ || doomed_[index];
      bool is_fill = true;
      trace_.for_each_access(step, [&](const Footprint& footprint, const Access& access) {
        const bool survivor = survives_[access.slot] && trace_.slots[access.slot].buffer;
        dropped |= tainted[access.slot] || (skips_writes && footprint.written && survivor);
        is_fill &= !footprint.read || filled[access.slot];
      });
      if (dropped && step.recipe->collective) {
        if (skips_writes) abstain(trace_, step, error);
        is_deferred = !skips_writes;
      }
      trace_.for_each_access(step, [&](const Footprint& footprint, const Access& access) {
        if (!footprint.written) return;
        if (!dropped) {
          filled[access.slot] = is_fill;
          return;
        }
        tainted[access.slot] = true;
        if (!is_deferred && !trace_.slots[access.slot].buffer && !filled[access.slot]) {
          outcome_.lost[access.slot] = error;
        }
      });
      if (dropped && !is_deferred) continue;
      kept.push_back(step);
      doomed.push_back(dropped);
    }
    steps_ = std::move(kept);
    doomed_ = std::move(doomed);
    if (!doom_) doom_ = error;
    begin_ = 0;
    end_ = steps_.size();
    suspect_ = kNone;
  }

  static constexpr size_t kNone = -1;

  Trace& trace_;
  std::vector<Step> steps_;
  std::vector<bool> doomed_;  // for each step
  std::exception_ptr doom_;
  std::vector<bool> survives_;
  size_t begin_ = 0;  // the current piece
  size_t end_;
  size_t suspect_ = kNone;  // a step to run alone, as a library call
  Outcome outcome_;
};

// A collective polls while it waits, and so from within its step.
void rethrow_interruption(const std::exception_ptr& error) {
  try {
    std::rethrow_exception(error);
  } catch (const Interrupted&) {
    throw;
  } catch (const StepFailed& failed) {
    if (failed.cause) rethrow_interruption(failed.cause);
  } catch (const std::exception&) {
    return;
  }
}

Outcome run_or_recover(Trace& trace, const RunOptions& options) {
  try {
    if (mode() == Mode::Check) {
      expand_replays(trace);
      return {execute_checked(trace), {}};
    }
    execute(trace, trace.steps, Route::Lowered, options);
    return {};
  } catch (const std::exception&) {
    rethrow_interruption(std::current_exception());
    expand_replays(trace);
    track_collectives(trace, {});
    return Recovery(trace).run(std::current_exception());
  }
}

}  // namespace

Outcome run_trace(Trace& trace, const RunOptions& options) {
  track_collectives(trace, options);
  Outcome outcome = run_or_recover(trace, options);
  trace.progress.clear();
  return outcome;
}

std::exception_ptr durable(const std::exception_ptr& error) {
  try {
    std::rethrow_exception(error);
  } catch (const c10::Error&) {
    return error;
  } catch (const std::exception& other) {
    return std::make_exception_ptr(Error(other.what()));
  }
}

}  // namespace quickmatch::bridge
