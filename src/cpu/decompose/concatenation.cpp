#include "cpu/decompose/concatenation.h"

#include <algorithm>

namespace quickmatch::cpu {
namespace {

constexpr int64_t kWholeVectors = 16;  // elements
constexpr int kMaxOperations = 3;      // as a negation has between two conversions

// Each half is computed twice, so it must be little more than a load of contiguous elements.
bool is_cheap(const Graph& graph, NodeId id) {
  for (int operations = 0; graph[id].op == Op::Convert || graph[id].op == Op::Neg; ++operations) {
    if (operations == kMaxOperations) return false;
    id = graph[id].operands[0];
  }
  return graph[id].op == Op::View && graph[id].window(graph[id].type.shape).strides.back() == 1;
}

bool has_cheap_halves(const Graph& graph, const Node& node) {
  return node.op == Op::Concat && node.operands.size() == 2 &&
         node.ints[0] == node.type.rank() - 1 &&
         graph[node.operands[0]].type == graph[node.operands[1]].type &&
         node.type.shape.back() % (2 * kWholeVectors) == 0 && node.type.elements() > 0 &&
         std::ranges::all_of(node.operands, [&](NodeId half) { return is_cheap(graph, half); });
}

}  // namespace

std::vector<bool> find_selectable_halves(const Graph& graph) {
  std::vector<bool> has_other_readers(graph.size());
  for (const NodeId output : graph.outputs) has_other_readers[output] = true;
  std::vector<bool> found(graph.size());
  for (NodeId id = graph.size(); id-- > 0;) {
    const Node& node = graph[id];
    found[id] = !has_other_readers[id] && has_cheap_halves(graph, node);
    if (is_pointwise(node.op)) continue;
    for (const NodeId operand : node.operands) has_other_readers[operand] = true;
  }
  return found;
}

Value select_between_halves(Value first, Value second) {
  const int last = first.rank() - 1;
  Dims whole = first.shape();
  whole[last] *= 2;
  Dims both = first.shape();
  both.insert(both.begin() + last, 2);
  const Value is_first = equal(iota(first.graph(), both, last, DType::I32), 0);
  return reshape(where(is_first, unsqueeze(first, last), unsqueeze(second, last)), whole);
}

}  // namespace quickmatch::cpu
