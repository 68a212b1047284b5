// Finds the scans that run as library code (runtime/scan.h), and not as nests.
#pragma once

#include <llvm/ADT/DenseMap.h>

#include "cpu/ir/program.h"

namespace quickmatch::cpu {

// For convert(scan(convert(x, f64)), f32), `terms` is x and `result` is the outer conversion.
struct FusedScan {
  NodeId terms;
  NodeId result;
  RowScan scan;
};

// The large scans with few elements between their steps, by their Scan nodes.
llvm::DenseMap<NodeId, FusedScan> find_row_scans(const Graph& graph);

}  // namespace quickmatch::cpu
