// Specializes a graph on the values of its quantized weights, which only a run's arguments show.
#pragma once

#include "cpu/compiler.h"

namespace quickmatch::cpu {

// A graph with no such weights is compiled at once. Any other is compiled when it runs, once for
// each combination of its weights' bounds. A buffer is scanned for those only once.
std::shared_ptr<const Executable> compile_specialized(Graph graph,
                                                      std::shared_ptr<Compiler> compiler);

}  // namespace quickmatch::cpu
