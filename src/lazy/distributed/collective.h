// Calls that other ranks make too. Recovery may run a trace many times, whole or in pieces, yet
// each of its collectives must be issued exactly once, and in order.
#pragma once

#include <array>

#include "lazy/trace/trace.h"

namespace quickmatch::lazy {

// The state of one call of a collective. It lasts until its trace has run to the end.
struct CollectiveProgress {
  virtual ~CollectiveProgress() = default;
  std::function<void()> poll;  // to call while waiting; may be empty, and may throw Interrupted
};

// The transport's side of a collective. `timeout` is in seconds.
class Collective {
 public:
  virtual ~Collective() = default;

  virtual std::shared_ptr<CollectiveProgress> new_progress() const = 0;
  // Returns the result, or throws. A later call with the same `progress` resumes the wait, or
  // repeats the result or the error. `operand` is null if it is empty.
  virtual HostMemory run(const void* operand, double timeout,
                         CollectiveProgress& progress) const = 0;
  // Unless the collective has been issued, issues it so that it fails on all ranks with `cause`.
  virtual void abort(const std::exception_ptr& cause, double timeout,
                     CollectiveProgress& progress) const = 0;
};

// While one exists, this process has peers, and recovery keeps in step with them.
class PeerScope {
 public:
  PeerScope();
  ~PeerScope();
  PeerScope(const PeerScope&) = delete;
  PeerScope& operator=(const PeerScope&) = delete;
};
bool has_peers();
// Also true of a rank that has yet to join its job, by the variable that torchrun sets.
bool expects_peers();

// The spec of a call with three tensors: `operand`, `result`, and the one-byte token that orders
// collectives (see collective_order.h). The caller sets its name and hash.
CallSpec collective_spec(std::shared_ptr<const Collective> collective, Footprint operand,
                         Footprint result);
// The scalars to record such a call with.
std::array<int64_t, 2> collective_scalars(double timeout);

// Gives each collective of `trace` its progress, unless it has one from an interrupted run. While
// it waits, it calls the `poll` of `options`.
void track_collectives(Trace& trace, const RunOptions& options);

// Calls Collective::abort for a call of `trace` that will not run.
void abort_collective(const Trace& trace, const TracedCall& call, const std::exception_ptr& cause);

}  // namespace quickmatch::lazy
