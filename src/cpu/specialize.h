// Specializes a graph on what only a run's arguments show: the values of its quantized weights, and
// the room that there is to append to its caches.
#pragma once

#include "cpu/compiler.h"

namespace quickmatch::cpu {

// A graph with neither is compiled at once. Any other is compiled when it runs, once for each
// combination of its weights' bounds and its caches' pitches.
std::shared_ptr<const Executable> compile_specialized(Graph graph,
                                                      std::shared_ptr<Compiler> compiler);

}  // namespace quickmatch::cpu
