#include "cpu/ir/argument_bounds.h"

namespace quickmatch::cpu {

std::vector<NodeId> quantized_weights(const Graph& graph) {
  std::vector<NodeId> weights;
  std::vector<bool> is_expanded(graph.size(), false);
  for (NodeId id = graph.size(); id-- > 0;) {
    const Node& node = graph[id];
    if (node.op == Op::Dot) is_expanded[node.operands[1]] = true;
    if (!is_expanded[id]) continue;
    if (is_pointwise(node.op) || node.op == Op::View || node.op == Op::Concat) {
      for (const NodeId operand : node.operands) is_expanded[operand] = true;
    } else if (node.op == Op::Parameter && is_byte(node.type.dtype) && node.ints[1] == 0) {
      weights.push_back(id);
    }
  }
  return weights;
}

}  // namespace quickmatch::cpu
