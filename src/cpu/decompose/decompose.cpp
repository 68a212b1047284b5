#include "cpu/decompose/decompose.h"

#include "cpu/decompose/assignment.h"
#include "cpu/decompose/attention.h"
#include "cpu/decompose/concatenation.h"
#include "cpu/decompose/convolution.h"
#include "cpu/decompose/matmul.h"
#include "cpu/decompose/quantized_matmul.h"
#include "cpu/decompose/reduction.h"
#include "cpu/fusion/inlining.h"
#include "passes/common_subexpressions.h"
#include "passes/dead_code.h"
#include "passes/pipeline.h"
#include "passes/rewrite.h"

namespace quickmatch::cpu {
namespace {

bool is_convolution(Op op) { return op >= Op::Conv && op <= Op::ConvWeightGrad; }

// Rows that are gathered several times each are worth making contiguous first.
Value gather_from_rows(Graph& graph, Node node) {
  constexpr int64_t kMinRow = 8;
  const Value table(graph, node.operands[0]);
  const bool has_rows =
      table.rank() >= std::ssize(node.operands) && table.shape().back() >= kMinRow;
  if (!has_rows || table.op() != Op::View || table.node().ints.back() <= 1 ||
      node.type.elements() < 2 * table.elements()) {
    return {};
  }
  node.operands[0] = stored_row_major(table).id();
  return append(graph, std::move(node));
}

Graph expand(const Graph& graph, const Machine& machine, const ArgumentBounds& bounds) {
  const Target& target = machine.target;
  AttentionExpander attention(attention_style(machine));
  QuantizedMatmuls quantized(target, bounds);
  WinogradGuard guard;
  const std::vector<bool> has_selectable_halves = find_selectable_halves(graph);
  const auto expand_node = [&](Graph& result, const Node& node, NodeId id) -> Value {
    const auto operand = [&](int index) { return Value(result, node.operands[index]); };
    const auto spec = [&] { return ConvSpec::decode(node.ints); };
    switch (node.op) {
      case Op::Reduce:
        return is_long_reduction(result, node)
                   ? reduce_in_steps(operand(0), node.combiner(), DimsRef(node.ints).drop_front())
                   : Value();
      case Op::Gather:
        return gather_from_rows(result, node);
      case Op::Concat:
        return has_selectable_halves[id] ? select_between_halves(operand(0), operand(1)) : Value();
      case Op::Assign:
        return expand_assign(operand(0));
      case Op::Dot:
        if (const Value product = quantized.expand(operand(0), operand(1))) return product;
        {
          const auto [a, b] = with_even_depth(operand(0), operand(1), target);
          return multiply_matrices(a, b, target);
        }
      case Op::Conv:
        return expand_conv(operand(0), operand(1), spec(), machine, guard);
      case Op::ConvInputGrad:
        return expand_conv_input_grad(operand(0), operand(1), node.type.shape, spec(), machine,
                                      guard);
      case Op::ConvWeightGrad:
        return expand_conv_weight_grad(operand(0), operand(1), node.type.shape, spec(), machine,
                                       guard);
      default:
        return attention.expand(result, node, graph, id);
    }
  };
  NodeId last_convolution = kNoNode;
  for (NodeId id = 0; id < graph.size(); ++id) {
    if (is_convolution(graph[id].op)) last_convolution = id;
  }
  // The check comes before anything that a wrong value could reach, and before the weights'
  // updates.
  return rewrite(graph, [&](Graph& result, const Node& node, NodeId id) {
    if (graph.has_effects(id)) guard.check();
    const Value value = expand_node(result, node, id);
    if (id == last_convolution) guard.check();
    return value;
  });
}

}  // namespace

Graph decompose(Graph graph, const Machine& machine, const ArgumentBounds& bounds) {
  bool has_convolutions = false;
  for (NodeId id = 0; id < graph.size(); ++id) has_convolutions |= graph[id].op == Op::Conv;
  run_pass("expand", [&](const Graph& whole) { return expand(whole, machine, bounds); }, graph);
  // A convolution pads its input just as its weight's gradient and its siblings do.
  if (has_convolutions) run_pass("merge_common_subexpressions", merge_common_subexpressions, graph);
  run_pass("remove_dead_code", remove_dead_code, graph);
  return graph;
}

}  // namespace quickmatch::cpu
