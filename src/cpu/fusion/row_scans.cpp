#include "cpu/fusion/row_scans.h"

#include <llvm/ADT/STLExtras.h>

namespace quickmatch::cpu {
namespace {

constexpr int64_t kMinElements = 4096;  // fewer gain more from being fused with their producer
constexpr int64_t kMaxColumns = 15;     // more fill a nest's vectors well enough

int64_t columns_of(const Node& scan) {
  return product(DimsRef(scan.type.shape).drop_front(scan.ints[1] + 1));
}

bool suits_library(const Node& node) {
  if (node.op != Op::Scan) return false;
  return llvm::is_contained({DType::F32, DType::F64, DType::I64}, node.type.dtype) &&
         node.type.elements() >= kMinElements && columns_of(node) <= kMaxColumns;
}

}  // namespace

llvm::DenseMap<NodeId, FusedScan> find_row_scans(const Graph& graph) {
  llvm::DenseMap<NodeId, FusedScan> scans;
  for (NodeId id = 0; id < graph.size(); ++id) {
    const Node& node = graph[id];
    if (!suits_library(node)) continue;
    const int64_t length = node.type.shape[node.ints[1]];
    scans[id] = {node.operands[0],
                 id,
                 {node.type.elements() / length / columns_of(node), length, columns_of(node),
                  node.type.dtype, node.combiner()}};
  }
  if (scans.empty()) return scans;

  std::vector<int> uses(graph.size());
  for (const NodeId output : graph.outputs) ++uses[output];
  for (NodeId id = 0; id < graph.size(); ++id) {
    for (const NodeId operand : graph[id].operands) ++uses[operand];
  }
  for (NodeId id = 0; id < graph.size(); ++id) {
    if (graph[id].op != Op::Convert || graph[id].type.dtype != DType::F32) continue;
    const auto found = scans.find(graph[id].operands[0]);
    if (found == scans.end() || uses[found->first] > 1) continue;
    auto& [terms, result, scan] = found->second;
    const Node& widening = graph[terms];
    if (scan.dtype != DType::F64 || widening.op != Op::Convert ||
        graph[widening.operands[0]].type.dtype != DType::F32) {
      continue;
    }
    terms = widening.operands[0];
    result = id;
    scan.dtype = DType::F32;
    scan.is_widened = true;
  }
  return scans;
}

}  // namespace quickmatch::cpu
