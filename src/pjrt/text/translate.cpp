#include "pjrt/text/translate.h"

#include "ir/builder.h"
#include "pjrt/text/assignment.h"
#include "pjrt/text/convolution.h"
#include "pjrt/text/loops.h"
#include "pjrt/text/windows.h"
#include "support/errors.h"

namespace quickmatch::pjrt {
namespace {

class Translator {
 public:
  Translator(const Graph& graph, Function& function, const Terms& arguments)
      : graph_(graph), function_(function), arguments_(arguments) {}

  Terms run() && {
    for (NodeId id = 0; id < graph_.size(); ++id) terms_.push_back(term_for(graph_[id]));
    return terms_of(graph_.outputs);
  }

 private:
  Terms terms_of(Span<NodeId> ids) const {
    Terms terms;
    for (const NodeId id : ids) terms.push_back(terms_[id]);
    return terms;
  }

  Term term_for(const Node& node) {
    const Type& type = node.type;
    Terms in = terms_of(node.operands);
    if (is_pointwise(node.op)) {
      invariant(!info(node.op).hlo.empty(), info(node.op).name, " was not decomposed");
      for (Term& operand : in) operand = broadcast(operand, type.shape);
      return function_.add(form::Elementwise{node.op}, type, in);
    }
    switch (node.op) {
      case Op::Parameter:
        return arguments_[node.ints[0]];
      case Op::Constant:
        return function_.add(form::Constant{node.ints[0]}, type);
      case Op::Iota:
        return function_.add(form::Iota{}, type);
      case Op::Bitcast:
        return reinterpreted(in[0], type);
      case Op::View:
        return read_window(in[0], node.window(type.shape));
      case Op::Update:
        return write_window(in[0], in[1], node.window(in[1].shape()));
      case Op::Concat:
        return joined(in, node.ints[0]);
      case Op::Gather:
        return function_.add(form::Gather{}, type, {in[0], stacked(in, 1)});
      case Op::Scatter:
        return function_.add(form::Scatter{node.combiner()}, type, {in[0], stacked(in, 2), in[1]});
      case Op::Reduce:
        return reduction(node);
      case Op::Scan:
        return function_.add(running(node), type, {in[0], identity(node)});
      case Op::Sort:
        return sorting_positions(in[0], type);
      case Op::Fft:
        return function_.add(form::Fft{static_cast<FftKind>(node.ints[0])}, type, in);
      case Op::Assign:
        return solve_assignment(in[0], translate);
      case Op::Dot:
        return function_.add(form::Dot{graph_.numerics.allows_tf32}, type, in);
      case Op::Conv:
      case Op::ConvInputGrad:
      case Op::ConvWeightGrad:
        return convolve(node, in);
      case Op::Shard:
        return function_.add(form::Shard{Sharding::of(node.ints, type.rank())}, type, in);
      case Op::Call:
        if (const Graph* const body = loop_body(graph_, node)) return loop(*body, in);
        return function_.add(call_of(*graph_.host_call(node.ints[0])), {}, in);
      case Op::Attention:
      case Op::AttentionGrad:
        return attention(node, in);
      case Op::Result:
        return converted(function_.add(form::Result{node.ints[0]}, result_type(node), in),
                         type.dtype);
      default:
        throw InternalError(join_text(info(node.op).name, " has no translation for XLA"));
    }
  }

  // The operands from `first` on, side by side along a new last dimension.
  static Term stacked(const Terms& operands, int first) {
    Dims shape = operands[first].shape();
    shape.push_back(1);
    Terms columns(operands.begin() + first, operands.end());
    for (Term& column : columns) column = reshaped(column, shape);
    return joined(columns, std::ssize(shape) - 1);
  }

  Term sorting_positions(Term keys, const Type& type) const {
    const Type key{keys.dtype(), {}};
    const Type position{DType::I64, {}};
    auto is_before = std::make_shared<Function>();
    const Terms in = is_before->add_parameters({key, key, position, position});
    is_before->finish(
        {is_before->add(form::Elementwise{Op::Lt}, {DType::Bool, {}}, {in[0], in[1]})});
    const Term columns = function_.add(form::Iota{}, {DType::I64, {keys.shape()[1]}});
    const Term positions = broadcast(columns, keys.shape(), {1});
    const Term both = function_.add(form::Sort{std::move(is_before)}, {}, {keys, positions});
    return function_.add(form::Slice{{0, 0}, type.shape, {1, 1}}, type,
                         {function_.add(form::Result{1}, positions.type(), {both})});
  }

  Term identity(const Node& node) const {
    Graph scratch;
    const Value value = identity_of(scratch, node.combiner(), node.type.dtype);
    return function_.add(form::Constant{value.node().ints[0]}, value.type());
  }

  Term reduction(const Node& node) const {
    const DimsRef dims = DimsRef(node.ints).drop_front();
    const Node& source = graph_[node.operands[0]];
    if (source.op == Op::View) {
      const std::optional<Term> pooled =
          reduce_sliding(terms_[source.operands[0]], source.window(source.type.shape), dims,
                         node.combiner(), identity(node));
      if (pooled) return *pooled;
    }
    return function_.add(form::Reduce{node.combiner(), Dims(dims)}, node.type,
                         {terms_[node.operands[0]], identity(node)});
  }

  // XLA recognizes a window that reaches back to the start as a scan, and avoids quadratic time.
  static form::ReduceWindow running(const Node& scan) {
    const Dims ones(scan.type.rank(), 1);
    form::ReduceWindow window{scan.combiner(), ones, ones, ones, Dims(ones.size(), 0)};
    const int64_t dim = scan.ints[1];
    window.size[dim] = scan.type.shape[dim];
    window.low[dim] = window.size[dim] - 1;
    return window;
  }

  Term attention(const Node& node, const Terms& in) const {
    const form::CudnnAttention how{node.op == Op::AttentionGrad, node.ints[0] != 0,
                                   std::bit_cast<double>(node.ints[2])};
    if (!how.is_gradient) return function_.add(how, {}, in);
    const auto narrow = [&](Term x) { return converted(x, in[3].dtype()); };
    return function_.add(how, {}, {in[3], in[4], in[5], in[2], narrow(in[0]), narrow(in[1])});
  }

  // cuDNN rounds its results, except for the log-sum-exp, to the type of its operands.
  Type result_type(const Node& result) const {
    const Node& whole = graph_[result.operands[0]];
    if (whole.op == Op::Call || result.type.rank() == 3) return result.type;
    return {graph_[whole.operands.back()].type.dtype, result.type.shape};
  }

  Term loop(const Graph& graph, const Terms& state) const {
    std::vector<Type> types;
    for (const Term each : state) types.push_back(each.type());
    auto condition = std::make_shared<Function>();
    condition->finish({condition->add_parameters(types).front()});
    auto body = std::make_shared<Function>();
    body->finish(translate(graph, *body, body->add_parameters(types)));
    return function_.add(form::While{std::move(condition), std::move(body)}, {}, state);
  }

  static form::Call call_of(const HostCall& callee) {
    form::Call call{callee.name, {}};
    for (const HostCall::Result& result : callee.results) call.results.push_back(result.type);
    return call;
  }

  const Graph& graph_;
  Function& function_;
  const Terms& arguments_;
  Terms terms_;
};

}  // namespace

Terms translate(const Graph& graph, Function& function, const Terms& arguments) {
  return Translator(graph, function, arguments).run();
}

}  // namespace quickmatch::pjrt
