#include "cpu/fusion/inlining.h"

#include <llvm/ADT/SmallVector.h>

#include <algorithm>

namespace quickmatch::cpu {
namespace {

constexpr int kMaxExpressionNodes = 160;  // nodes; this also bounds every recursion over them
constexpr int kMaxAssemblyDepth = 32;
constexpr double kStoreCost = 4;     // of an element, in additions; a load costs one
constexpr double kHoistedCost = 64;  // what a scalar may cost, since it is computed once a tile
constexpr double kContractionReuse = 16;

// How a value is read. Readers in one context use the same index in the same loop, so they share.
struct Demand {
  llvm::SmallVector<NodeId, 4> contexts;
  double reads = 0;
  int users = 0;
  bool needs_memory = false;
  bool is_part = false;  // a user could take it as part of its own assembly

  void add(NodeId context, double count) {
    const auto recent = Span(contexts).take_back(4);
    if (std::ranges::find(recent, context) != recent.end()) return;
    contexts.push_back(context);
    reads += count;
  }
};

bool is_elementwise(const Graph& graph, const Node& node) {
  return is_pointwise(node.op) ||
         (node.op == Op::Bitcast &&
          size_of(node.type.dtype) == size_of(graph[node.operands[0]].type.dtype));
}

bool can_inline(const Graph& graph, const Node& node) {
  return is_elementwise(graph, node) || node.op == Op::Gather ||
         (node.op == Op::Reduce && reduction_length(graph, node) <= kMaxUnrolledReduction);
}

// One index then serves so many elements that each costs only its load.
bool gathers_rows(const Graph& graph, const Node& node) {
  constexpr int64_t kLongRow = 16;
  return node.op == Op::Gather &&
         node.type.elements() >= kLongRow * graph[node.operands[1]].type.elements();
}

bool is_reshape(const Graph& graph, const Node& view) {
  return view.type.elements() == graph[view.operands[0]].type.elements() &&
         view.window(view.type.shape).is_contiguous();
}

NodeId before_reshapes(const Graph& graph, NodeId id) {
  while (graph[id].op == Op::View && is_reshape(graph, graph[id])) id = graph[id].operands[0];
  return id;
}

// The gathers of a small part of an array that is later edited. If one were inlined, the old array
// could still be in use after the edit, which would then have to copy all of it.
std::vector<bool> gathers_before_edits(const Graph& graph) {
  constexpr int64_t kSmallPart = 4;
  std::vector<bool> is_edited(graph.size());
  std::vector<bool> found(graph.size());
  for (NodeId id = graph.size(); id-- > 0;) {
    const Node& node = graph[id];
    if (node.op != Op::Gather && node.op != Op::Scatter && node.op != Op::Update) continue;
    const NodeId array = before_reshapes(graph, node.operands[0]);
    if (node.op != Op::Gather) is_edited[array] = true;
    found[id] = node.op == Op::Gather && is_edited[array] &&
                kSmallPart * node.type.elements() <= graph[array].type.elements();
  }
  return found;
}

// From the outputs back, supposing that every value which is read more than once is stored. If one
// is not, the cost of its operands is part of the cost that decided so.
std::vector<Demand> measure_demand(const Graph& graph) {
  std::vector<Demand> demands(graph.size());
  NodeId fresh_context = graph.size();
  for (const NodeId output : graph.outputs) {
    demands[output].add(fresh_context++, static_cast<double>(graph[output].type.elements()));
    ++demands[output].users;
  }
  for (NodeId id = graph.size(); id-- > 0;) {
    const Node& node = graph[id];
    const Demand& demand = demands[id];
    const auto elements = static_cast<double>(node.type.elements());
    const bool has_one_context = demand.contexts.size() == 1 && !demand.needs_memory;
    for (size_t index = 0; index < node.operands.size(); ++index) {
      Demand& operand = demands[node.operands[index]];
      const auto size = static_cast<double>(graph[node.operands[index]].type.elements());
      ++operand.users;
      if (node.op == Op::View) {
        const bool shares = has_one_context && is_reshape(graph, node);
        operand.add(shares ? demand.contexts[0] : id, demand.reads);
        operand.needs_memory |= demand.needs_memory;
      } else if (is_elementwise(graph, node)) {
        const bool shares = has_one_context && demand.reads <= elements;
        const double reads = demand.needs_memory ? elements : std::min(demand.reads, elements);
        operand.add(shares ? demand.contexts[0] : id, reads);
      } else {
        operand.add(fresh_context++, size);
        operand.needs_memory |= (node.op == Op::Gather && index == 0) || node.op == Op::Bitcast;
        operand.is_part |= node.op == Op::Concat || (node.op == Op::Update && index == 0);
      }
    }
  }
  return demands;
}

bool widens_a_load(const Graph& graph, const Node& node, double cost) {
  return node.op == Op::Convert && is_half(graph[node.operands[0]].type.dtype) && cost <= 2;
}

bool is_worth_storing(const Graph& graph, const Node& node, double cost, double reads) {
  if (node.type.rank() == 0) return cost > kHoistedCost;
  const double reuse = reads / static_cast<double>(node.type.elements());
  if (reuse <= 1 || widens_a_load(graph, node, cost)) return false;
  return reuse > kContractionReuse || cost * (reuse - 1) > kStoreCost + reuse;
}

}  // namespace

Value stored_row_major(Value x) {
  return update(full(x.graph(), x.type(), 0), x, Window::identity(x.shape()));
}

int64_t reduction_length(const Graph& graph, const Node& reduce) {
  int64_t length = 1;
  for (const int64_t dim : DimsRef(reduce.ints).drop_front()) {
    length *= graph[reduce.operands[0]].type.shape[dim];
  }
  return length;
}

std::vector<Materialization> choose_materialization(const Graph& graph) {
  const std::vector<Demand> demands = measure_demand(graph);
  const std::vector<bool> precedes_edit = gathers_before_edits(graph);
  std::vector<Materialization> choices(graph.size(), Materialization::Inline);
  struct Estimate {
    double cost = 1;           // of one element where it is read
    int size = 1;              // of its expression, or the depth of its assembly
    bool is_epilogue = false;  // storing it would replace the store of a reduction
  };
  std::vector<Estimate> weights(graph.size());

  for (NodeId id = 0; id < graph.size(); ++id) {
    const Node& node = graph[id];
    const Demand& demand = demands[id];
    const int64_t elements = node.type.elements();
    const bool is_inlinable = can_inline(graph, node);
    Estimate weight{static_cast<double>(info(node.op).cost), 1};
    if (node.op == Op::View) {
      // Reading a small array through a broadcast is as good as free.
      weight = weights[node.operands[0]];
      ++weight.size;
      if (graph[node.operands[0]].type.elements() < elements && weight.cost <= 1) weight.cost = 0;
      weight.is_epilogue &=
          graph[node.operands[0]].type.elements() == elements && demand.contexts.size() == 1;
      if (weight.size > kMaxExpressionNodes) choices[id] = Materialization::Store;
    } else if (is_inlinable && gathers_rows(graph, node)) {
      weight = {1, 1};
      for (const NodeId operand : node.operands) weight.size += weights[operand].size;
      if (weight.size > kMaxExpressionNodes || is_worth_storing(graph, node, 1, demand.reads)) {
        choices[id] = Materialization::Store;
      }
    } else if (is_inlinable) {
      const int64_t times = node.op == Op::Reduce ? reduction_length(graph, node) : 1;
      for (const NodeId operand : node.operands) {
        const bool is_hoisted = graph[operand].type.rank() == 0 && node.type.rank() > 0;
        weight.cost += is_hoisted ? 0 : static_cast<double>(times) * weights[operand].cost;
        weight.size += static_cast<int>(times) * weights[operand].size;
        weight.is_epilogue |= weights[operand].is_epilogue && is_elementwise(graph, node);
      }
      if (weight.size > kMaxExpressionNodes ||
          (weight.is_epilogue && demand.reads > static_cast<double>(elements)) ||
          is_worth_storing(graph, node, weight.cost, demand.reads)) {
        choices[id] = Materialization::Store;
      }
    } else if (node.op == Op::Concat || node.op == Op::Update) {
      for (const NodeId operand : node.operands) {
        if (choices[operand] != Materialization::Assemble) continue;
        weight.size = std::max(weight.size, weights[operand].size + 1);
      }
      const bool is_box = node.op == Op::Concat ||
                          as_box(node.window(graph[node.operands[1]].type.shape), node.type.shape);
      // A contraction's padded operand was given the order of dimensions that suits it.
      const bool is_contracted =
          node.op == Op::Update && (demand.reads > 4 * static_cast<double>(elements) ||
                                    graph[node.operands[1]].type == node.type);
      // An edit of a stored array stays an array of its own, so that it can be made in place.
      const NodeId base = before_reshapes(graph, node.operands[0]);
      const bool is_edit = node.op == Op::Update && is_stored(choices[base]);
      if (is_box && !is_edit && demand.users == 1 && demand.is_part &&
          weight.size < kMaxAssemblyDepth) {
        choices[id] = Materialization::Assemble;
      } else {
        choices[id] =
            is_box && !is_contracted ? Materialization::Store : Materialization::StoreRowMajor;
      }
    } else if (node.op != Op::Constant && node.op != Op::Iota) {
      choices[id] = Materialization::Store;
    }
    if ((demand.needs_memory || precedes_edit[id]) && choices[id] == Materialization::Inline &&
        node.op != Op::View) {
      choices[id] = Materialization::Store;
    }
    if (!is_stored(choices[id])) {
      weights[id] = weight;
    } else {
      weights[id].is_epilogue =
          node.op == Op::Reduce && demand.contexts.size() == 1 && elements > 1;
    }
  }
  return choices;
}

}  // namespace quickmatch::cpu
