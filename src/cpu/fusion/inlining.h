// Producer fusion: which values are inlined into their readers, and which are materialized.
#pragma once

#include <vector>

#include "ir/builder.h"

namespace quickmatch::cpu {

enum class Materialization : uint8_t {
  Inline,    // recomputed by each reader, at the reader's index
  Assemble,  // a Concat or Update whose parts are written straight into its one user's array
  Store,     // in whatever layout suits its operands
  StoreRowMajor,
};

constexpr bool is_stored(Materialization choice) { return choice >= Materialization::Store; }

// Later passes undo a store where its readers can share its loops or its tiles.
std::vector<Materialization> choose_materialization(const Graph& graph);

// The number of elements that a Reduce combines into each result. A short reduction is unrolled.
inline constexpr int64_t kMaxUnrolledReduction = 4;
int64_t reduction_length(const Graph& graph, const Node& reduce);

// The same value, forced to be materialized in row-major order. It is spelled as an Update of every
// element, which no graph has once it is simplified.
Value stored_row_major(Value x);

}  // namespace quickmatch::cpu
