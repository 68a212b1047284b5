// Hides the time that collectives take behind the work that does not need their results.
//
// A large collective is two calls, a start and a wait. Each wait, and whatever depends on it, is
// moved down past the next starts. So with sharded weights, a layer computes while the next one's
// weights arrive:
//
//   start 1, wait 1, layer 1, start 2, wait 2, layer 2, start 3, wait 3, layer 3
//   start 1, start 2 | wait 1, layer 1, start 3 | wait 2, layer 2 | wait 3, layer 3
//
// The trace is cut at each wait, so what a collective has gathered is freed after its last use.
#pragma once

#include "lazy/trace/trace.h"

namespace quickmatch::lazy {

// The trace's slots must know whether they are needed, and none of its calls may have run.
void overlap_collectives(Trace& trace);

}  // namespace quickmatch::lazy
