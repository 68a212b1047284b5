// Translates View and Update into XLA's slices, pads and transposes where possible, since XLA
// optimizes those much better than gathers and scatters.
#pragma once

#include "ir/window.h"
#include "pjrt/text/function.h"

namespace quickmatch::pjrt {

// A slice, reshaped, transposed, reversed and broadcast. A small sliding window is a few such
// slices joined, and anything else is a gather.
Term read_window(Term x, const Window& window);

// The reduction over `dims` of what `window` reads, if that is a window sliding along x's own
// dimensions, as in pooling.
std::optional<Term> reduce_sliding(Term x, const Window& window, DimsRef dims, Combiner combiner,
                                   Term identity);

// A pad or a dynamic-update-slice if the window is a box, and otherwise a scatter.
Term write_window(Term x, Term part, const Window& window);

}  // namespace quickmatch::pjrt
