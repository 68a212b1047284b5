#include "passes/accumulate_slices.h"

#include <llvm/ADT/DenseMap.h>

#include "passes/dead_code.h"
#include "passes/forward_reads.h"
#include "passes/rewrite.h"

namespace quickmatch {
namespace {

constexpr int64_t kMinArrayElements = 4096;  // a smaller array costs less than two more kernels
constexpr int64_t kMinSlices = 8;

bool is_positive_zero(const Graph& graph, NodeId id) {
  if (graph[id].op == Op::View) id = graph[id].operands[0];
  return graph[id].op == Op::Constant && graph[id].ints[0] == 0;
}

bool is_padded_slice(const Graph& graph, NodeId id) {
  const Node& node = graph[id];
  return node.op == Op::Update && is_positive_zero(graph, node.operands[0]) &&
         node.type.elements() >=
             std::max(kMinArrayElements, kMinSlices * graph[node.operands[1]].type.elements());
}

Window window_of(Value update) { return update.node().window(update.operand(1).shape()); }

Value add_within(Value total, const Window& window, Operand part) {
  return update(total, view(total, window) + part, window);
}

// Adding the zeros would turn a -0.0 into 0.0, so the rule must know where those can be. A sum is
// -0.0 only where both terms are.
class Accumulator {
 public:
  Value operator()(Graph& graph, const Node& node, NodeId /*id*/) {
    if (node.op != Op::Add) return {};
    Value total(graph, node.operands[0]);
    Value padded(graph, node.operands[1]);
    if (!is_padded_slice(graph, padded.id())) std::swap(total, padded);
    if (!is_padded_slice(graph, padded.id()) || total.rank() == 0) return {};
    const Window window = window_of(padded);
    if (is_padded_slice(graph, total.id())) negative_zeros_[total.id()] = window_of(total);

    const auto known = negative_zeros_.find(total.id());
    if (known == negative_zeros_.end() ||
        (known->second && !misses(*known->second, window, total.shape()))) {
      const Value sum(graph, graph.add(node));
      negative_zeros_[sum.id()] = window;
      return sum;
    }
    if (known->second) total = add_within(total, *known->second, 0);
    total = add_within(total, window, padded.operand(1));
    negative_zeros_[total.id()] = std::nullopt;
    return total;
  }

 private:
  llvm::DenseMap<NodeId, std::optional<Window>> negative_zeros_;  // the only place for them, if any
};

}  // namespace

Graph accumulate_slices(Graph graph) {
  int64_t sums = 0;
  for (NodeId id = 0; id < graph.size(); ++id) {
    const Node& node = graph[id];
    sums += node.op == Op::Add &&
            (is_padded_slice(graph, node.operands[0]) || is_padded_slice(graph, node.operands[1]));
  }
  return sums < 2 ? std::move(graph) : remove_dead_code(rewrite(graph, Accumulator()));
}

}  // namespace quickmatch
