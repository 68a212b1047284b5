// A graph as text for XLA's tools. All dialects come from one translation, in `text/`.
#pragma once

#include <span>
#include <string>

#include "pjrt/text/decompose.h"
#include "pjrt/text/function.h"

namespace quickmatch::pjrt {

// Takes an unoptimized graph. Parameter i of the text is the graph's argument i,
// even if it is unused. Scalars become constants, whose bits are in `scalars`. A host call becomes
// a custom call of the same name, and checks are left out.
std::string module_text(Graph graph, std::span<const int64_t> scalars, Dialect dialect);
// The same, before it is written.
Function to_function(Graph graph, std::span<const int64_t> scalars, Dialect dialect, Shapes shapes);

}  // namespace quickmatch::pjrt
