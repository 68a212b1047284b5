#include "passes/stack_summed_products.h"

#include <llvm/ADT/STLExtras.h>

#include <vector>

#include "passes/dead_code.h"
#include "passes/rewrite.h"

namespace quickmatch {
namespace {

bool is_thin_product(const Graph& graph, const Node& node) {
  return node.op == Op::Dot && node.type.rank() == 2 &&
         graph[node.operands[0]].type.elements() + graph[node.operands[1]].type.elements() <=
             node.type.elements();
}

bool is_transpose(const Graph& graph, const Node& node) {
  if (node.op != Op::View || node.type.rank() != 2) return false;
  const Dims& shape = node.type.shape;
  return graph[node.operands[0]].type.shape == Dims{shape[1], shape[0]} &&
         node.ints == Dims{0, 1, shape[0]};
}

// The terms of a sum of products, each as its two factors.
void collect(Value sum, std::vector<Value>& lefts, std::vector<Value>& rights) {
  std::vector<std::pair<Value, bool>> pending = {{sum, false}};
  while (!pending.empty()) {
    const auto [term, is_turned] = pending.back();
    pending.pop_back();
    if (term.op() == Op::Add) {
      pending.insert(pending.end(), {{term.operand(1), is_turned}, {term.operand(0), is_turned}});
    } else if (term.op() == Op::View) {
      pending.emplace_back(term.operand(0), !is_turned);
    } else {
      lefts.push_back(is_turned ? transpose(term.operand(1), 0, 1) : term.operand(0));
      rights.push_back(is_turned ? transpose(term.operand(0), 0, 1) : term.operand(1));
    }
  }
}

}  // namespace

Graph stack_summed_products(Graph graph) {
  std::vector<int> uses(graph.size(), 0);
  for (const NodeId output : graph.outputs) ++uses[output];
  for (NodeId id = 0; id < graph.size(); ++id) {
    for (const NodeId operand : graph[id].operands) ++uses[operand];
  }
  std::vector<int> terms(graph.size(), 0);  // of a node that is a sum of products and nothing else
  std::vector<bool> is_inner(graph.size(), false);
  bool has_sums = false;
  for (NodeId id = 0; id < graph.size(); ++id) {
    const Node& node = graph[id];
    if (is_thin_product(graph, node)) terms[id] = 1;
    const auto is_term = [&](NodeId operand) { return terms[operand] > 0 && uses[operand] == 1; };
    if ((node.op != Op::Add && !is_transpose(graph, node)) || !llvm::all_of(node.operands, is_term))
      continue;
    for (const NodeId operand : node.operands) {
      terms[id] += terms[operand];
      is_inner[operand] = true;
    }
    has_sums |= terms[id] > 1;
  }
  if (!has_sums) return graph;

  return remove_dead_code(rewrite(graph, [&](Graph& target, const Node& node, NodeId id) -> Value {
    if (terms[id] < 2 || is_inner[id]) return {};
    std::vector<Value> lefts;
    std::vector<Value> rights;
    collect({target, target.add(node)}, lefts, rights);
    // Terms whose factors have different narrow types meet in the accumulator type.
    const auto differs = [&](Value factor) { return factor.dtype() != lefts[0].dtype(); };
    if (llvm::any_of(llvm::concat<Value>(lefts, rights), differs)) {
      for (Value& factor : llvm::concat<Value>(lefts, rights))
        factor = convert(factor, node.type.dtype);
    }
    return dot(concat(lefts, 1), concat(rights, 0));
  }));
}

}  // namespace quickmatch
