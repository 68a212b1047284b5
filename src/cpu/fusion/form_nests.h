// Lowers a graph to loop nests.
#pragma once

#include "cpu/ir/argument_bounds.h"
#include "cpu/ir/program.h"
#include "ir/graph.h"

namespace quickmatch::cpu {

// Makes a kernel of one nest for each stored value, and for each part of a Concat or Update, with
// everything else inlined. The graph has no contractions left and no dead nodes.
Program form_nests(const Graph& graph, const ArgumentBounds& bounds = {}, FirstWithRoom room = {});

}  // namespace quickmatch::cpu
