// Runs a whole trace so that a failure costs as little as it can.
#pragma once

#include "lazy/trace.h"

namespace quickmatch::bridge {

struct Outcome {
  std::exception_ptr error;  // the first one, as eager raises it
  // If there was one: for each slot that is left with no value, what reading it raises.
  std::vector<std::exception_ptr> lost;
};

// Thrown by RunOptions::poll, around its reason.
struct Interrupted : std::exception {
  explicit Interrupted(std::exception_ptr cause)
      : cause(std::move(cause)) {}  // NOLINT(bugprone-throw-keyword-missing)
  std::exception_ptr cause;
};

// Steps before a failed one stand. After it, writes to storages that outlive the trace are skipped,
// and what depends on the failure or on a skipped write is lost. Among other ranks, that skipping
// starts at the first collective that fails. Throws only Interrupted, and then has changed nothing
// but the progress of its collectives.
Outcome run_trace(Trace& trace, const RunOptions& options);

// An exception like `error` that may be raised many times and dropped on any thread, which one
// from Python may not.
std::exception_ptr durable(const std::exception_ptr& error);

}  // namespace quickmatch::bridge
