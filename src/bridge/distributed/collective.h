// Steps that other ranks take too. A tape may be run many times, in whole or in pieces, and yet
// each of its collectives is issued exactly once, in order. Nothing here needs PyTorch's headers.
#pragma once

#include "lazy/trace.h"

namespace quickmatch::bridge {

// Whether this process has recorded a collective.
bool has_peers();

// Gives each collective of `trace` a Progress, unless it has one from a run that was interrupted.
// Running it again then takes up where it was, or repeats its result or its error. While it waits,
// it polls as `options` say.
void track_collectives(Trace& trace, const RunOptions& options);

// Issues a collective whose step will not run, unless that is done. It then fails on all ranks,
// with a message that gives `cause`.
void abstain(const Trace& trace, const Step& step, const std::exception_ptr& cause);

// Runs the tape, of whatever thread, that has collectives pending.
void run_pending_collectives();

}  // namespace quickmatch::bridge
