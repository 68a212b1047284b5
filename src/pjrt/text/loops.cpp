#include "pjrt/text/loops.h"

#include <map>

#include "passes/pipeline.h"
#include "passes/rewrite.h"

namespace quickmatch::pjrt {
namespace {

Value as_type(Value x, const Type& type) {
  if (x.dtype() == type.dtype) return reshape(x, type.shape);
  if (size_of(x.dtype()) != size_of(type.dtype)) return bitcast(x, type);
  return reshape(bitcast(x, {type.dtype, x.shape()}), type.shape);
}

class LoopCloser {
 public:
  LoopCloser(Graph& outer, const Node& node) : outer_(outer), loop_(outer.host_call(node.ints[0])) {
    for (const NodeId operand : node.operands) operands_.emplace_back(outer, operand);
  }

  // Adds the closed loop to the outer graph, and returns the results of the original.
  std::vector<Value> run() {
    Graph body = optimize(close_loops(*loop_->loop_body));  // which may remove its checks
    // Each operand takes the type that the body reads it with, and the first is a bool.
    for (NodeId id = 0; id < body.size(); ++id) {
      if (body[id].op != Op::Parameter) continue;
      Value& operand = operands_[body[id].ints[0]];
      operand = as_type(operand, body[id].type);
    }
    operands_[0] = as_type(operands_[0], {DType::Bool, {}});
    body = rewrite(body, [&](Graph& target, const Node& node, NodeId /*id*/) {
      return without_scalars_or_checks(target, node);
    });
    add_outputs(body);

    auto closed = std::make_shared<HostCall>(HostCall{.name = loop_->name});
    for (const Value operand : operands_) closed->results.push_back({operand.type()});
    closed->loop_body = std::make_shared<const Graph>(std::move(body));
    const std::vector<Value> state = call(outer_, std::move(closed), operands_);
    if (!conditions_.empty()) check(state.back());
    std::vector<Value> results;
    for (const auto& [type, operand] : loop_->results)
      results.push_back(as_type(state[operand], type));
    return results;
  }

 private:
  Value state(Graph& body, int64_t index) {
    const auto found = parameters_.try_emplace(index, kNoNode).first;
    if (found->second == kNoNode)
      found->second = parameter(body, index, operands_[index].type()).id();
    return {body, found->second};
  }

  Value without_scalars_or_checks(Graph& body, const Node& node) {
    if (node.op == Op::Parameter) return as_type(state(body, node.ints[0]), node.type);
    if (node.op == Op::Check) return {body, conditions_.emplace_back(node.operands[0])};
    if (node.op != Op::Scalar) return {};
    operands_.push_back(scalar(outer_, loop_->first_scalar + node.ints[0], node.type.dtype));
    return state(body, std::ssize(operands_) - 1);
  }

  void add_outputs(Graph& body) {
    std::vector<Value> next;
    for (int64_t index = 0; index < std::ssize(operands_); ++index)
      next.push_back(state(body, index));
    for (size_t index = 0; index < loop_->results.size(); ++index) {
      Value& updated = next[loop_->results[index].updated_operand];
      updated = as_type({body, body.outputs[index]}, updated.type());
    }
    if (!conditions_.empty()) {
      operands_.push_back(constant(outer_, DType::Bool, 1));
      Value is_valid = state(body, std::ssize(next));
      for (const NodeId each : conditions_) is_valid = is_valid & Value(body, each);
      next[0] = next[0] & is_valid;
      next.push_back(is_valid);
    }
    body.outputs.clear();
    for (const Value each : next) body.outputs.push_back(each.id());
  }

  Graph& outer_;
  const std::shared_ptr<const HostCall> loop_;
  std::vector<Value> operands_;
  std::map<int64_t, NodeId> parameters_;
  std::vector<NodeId> conditions_;
};

}  // namespace

const Graph* loop_body(const Graph& graph, const Node& node) {
  return node.op == Op::Call ? graph.host_call(node.ints[0])->loop_body.get() : nullptr;
}

Graph close_loops(const Graph& graph) {
  std::map<NodeId, std::vector<Value>> results;
  return rewrite(graph, [&](Graph& target, const Node& node, NodeId id) -> Value {
    if (loop_body(target, node) != nullptr && graph.has_effects(id))
      return (results[id] = LoopCloser(target, node).run()).front();
    const auto loop = node.op == Op::Result ? results.find(graph[id].operands[0]) : results.end();
    return loop == results.end() ? Value() : loop->second[node.ints[0]];
  });
}

}  // namespace quickmatch::pjrt
