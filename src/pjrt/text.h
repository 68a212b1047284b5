// A graph as text for XLA's tools. Both forms come from one translation, in `text/`.
#pragma once

#include <span>
#include <string>

#include "ir/graph.h"

namespace quickmatch::pjrt {

// These take an unoptimized graph. Parameter i of the text is the graph's argument i,
// even if it is unused. Scalars become constants, whose bits are in `scalars`. A host call becomes
// a custom call of the same name, and checks are left out.
std::string hlo_text(Graph graph, std::span<const int64_t> scalars);
std::string stablehlo_text(Graph graph, std::span<const int64_t> scalars);

}  // namespace quickmatch::pjrt
