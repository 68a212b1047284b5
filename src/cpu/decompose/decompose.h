// Contractions are not special to the CPU compiler: each is a sum over a product of two views.
#pragma once

#include "cpu/ir/argument_bounds.h"
#include "cpu/target/machine.h"
#include "ir/graph.h"

namespace quickmatch::cpu {

// Rewrites matmuls, convolutions and attention into views, pointwise operations and reductions,
// and takes very long reductions in two steps. The result has no dead nodes.
Graph decompose(Graph graph, const Machine& machine, const ArgumentBounds& bounds = {});

}  // namespace quickmatch::cpu
