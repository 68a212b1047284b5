// The CPU compiler's passes in order, from a graph to a program that only lacks its machine code.
#pragma once

#include "cpu/ir/argument_bounds.h"
#include "cpu/ir/program.h"
#include "cpu/target/machine.h"
#include "ir/graph.h"

namespace quickmatch::cpu {

Program plan(Graph graph, const Machine& machine, const ArgumentBounds& bounds = {},
             FirstWithRoom room = {});

}  // namespace quickmatch::cpu
