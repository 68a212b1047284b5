#include "pjrt/text/decompose.h"

#include <llvm/ADT/SmallVector.h>

#include <algorithm>
#include <cmath>
#include <limits>
#include <numbers>

#include "ir/number.h"
#include "passes/dead_code.h"
#include "passes/expand_attention.h"
#include "passes/pipeline.h"
#include "passes/rewrite.h"
#include "pjrt/text/cudnn.h"
#include "pjrt/text/loops.h"
#include "support/errors.h"

namespace quickmatch::pjrt {
namespace {

// The coefficients start with the constant term.
Value polynomial(Value x, const std::vector<double>& coefficients) {
  Value total = constant(x.graph(), x.dtype(), coefficients.back());
  for (size_t index = coefficients.size() - 1; index-- > 0;)
    total = total * x + coefficients[index];
  return total;
}

// Taylor's series near zero. Elsewhere, the trapezoid rule on erfc's integral, with the correction
// for its pole (Chiarella and Reichel, 1968).
Value double_erf(Value x) {
  using std::numbers::pi;
  constexpr int kTerms = 13;
  constexpr double kStep = 0.5;
  const Value size = minimum(abs(x), 7);
  const Value square = size * size;
  std::vector<double> series;
  double factor = 2 * std::numbers::inv_sqrtpi;
  Value total = 0.5 / square;
  for (int n = 0; n < kTerms; ++n) {
    series.push_back(factor / (2 * n + 1));
    factor /= -(n + 1);
    const double node = std::pow((n + 1) * kStep, 2);
    total = total + std::exp(-node) / (square + node);
  }
  const Value far =
      1 - (size * (2 * kStep / pi) * exp(-square) * total - 2 / expm1(size * (2 * pi / kStep)));
  return where(size < 0.5, x * polynomial(square, series), where(x < 0, -far, far));
}

// A minimax fit of atanh(erf(x)) / x, which leaves erf a relative error below 1e-7 before rounding.
Value single_erf(Value x) {
  return tanh(x * polynomial(x * x, {1.12837927, 0.102769056, -0.00019182998, -0.000619785517,
                                     8.76376991e-05, -5.66854322e-06, 1.41856422e-07}));
}

Value threefry(Value key, Value counter) {
  constexpr int kRounds = 13;
  constexpr int kRotations[] = {13, 15, 26, 6, 17, 29, 16, 24};
  const auto word = [](Value x, int shift) {
    return convert(shift == 0 ? x : shift_right(x, shift), DType::U32);
  };
  Value keys[] = {word(key, 0), word(key, 32), {}};
  keys[2] = keys[0] ^ keys[1] ^ 0x1bd11bda;
  Value x = word(counter, 0) + keys[0];
  Value y = word(counter, 32) + keys[1];
  for (int round = 1; round < kRounds; ++round) {
    const int turn = kRotations[(round - 1) % 8];
    x = x + y;
    y = (shift_left(y, turn) | shift_right(y, 32 - turn)) ^ x;
    if (round % 4 != 0) continue;
    x = x + keys[round / 4 % 3];
    y = y + (keys[(round / 4 + 1) % 3] + round / 4);
  }
  return x + y;
}

// XLA saturates where PyTorch wraps around from a wider integer, and rounds to a half directly.
Value cast(Value x, DType to) {
  const DType from = x.dtype();
  if (is_half(from) != is_half(to) || (is_half(from) && from != to)) x = convert(x, DType::F32);
  if (to == DType::Bool) return from == DType::Bool ? x : not_equal(x, 0);
  if (is_float(from) && is_integer(to) && size_of(to) < 8 && to != DType::I32) {
    x = convert(x, size_of(to) == 4 || from == DType::F64 ? DType::I64 : DType::I32);
  }
  return convert(x, to);
}

// XLA wants indices of one type, and drops an update whose index is out of range.
Value with_clamped_indices(Graph& graph, Node node, size_t first) {
  const Dims shape = graph[node.operands[0]].type.shape;
  const bool is_long = *std::ranges::max_element(shape) > std::numeric_limits<int32_t>::max();
  for (size_t dim = 0; first + dim < node.operands.size(); ++dim) {
    Value index(graph, node.operands[first + dim]);
    const auto greatest = static_cast<uint64_t>(greatest_integer(index.dtype()));
    if (is_signed(index.dtype())) index = maximum(index, 0);
    index = minimum(index, std::min<uint64_t>(shape[dim] - 1, greatest));
    node.operands[first + dim] = convert(index, is_long ? DType::I64 : DType::I32).id();
  }
  return append(graph, std::move(node));
}

// StableHLO has no matmul of u8 by i8.
Value with_one_operand_type(Graph& graph, const Node& node) {
  const Value a(graph, node.operands[0]);
  const Value b(graph, node.operands[1]);
  return a.dtype() == b.dtype() ? Value() : dot(convert(a, DType::I16), convert(b, DType::I16));
}

// XLA would drop the zero of x + 0, and so keep the sign of -0.
Value without_zero_term(const Node& node, Values in) {
  if (node.op != Op::Add || !is_float(node.type.dtype)) return {};
  for (const int side : {0, 1}) {
    const Value other = in[1 - side];
    if (in[side].op() == Op::Constant && in[side].node().ints[0] == 0)
      return where(equal(other, 0), 0, other);
  }
  return {};
}

// The heads that share their keys are stacked, so that the keys are never repeated.
Value multiply(Value a, Value b, bool /*is_result*/) {
  a = convert(a, b.dtype());
  if (a.rank() == 4) return dot(a, b);
  const Value product = dot(reshape(a, {a.size(0), a.size(1), a.size(2) * a.size(3), a.size(4)}),
                            reshape(b, {b.size(0), b.size(1), b.size(3), b.size(4)}));
  Dims shape = a.shape();
  shape.back() = b.size(4);
  return reshape(product, shape);
}

// XLA does its own tiling, so attention is expanded as a single block.
int64_t all_rows(const AttentionInputs& inputs, bool /*is_gradient*/) {
  return inputs.query.size(2);
}

Value expand_pointwise(Op op, Values in) {
  switch (op) {
    case Op::Erf:
      return in[0].dtype() == DType::F64 ? double_erf(in[0]) : single_erf(in[0]);
    case Op::Trunc:
      return where(in[0] < 0, ceil(in[0]), floor(in[0]));
    case Op::MulAdd:
      return in[0] * in[1] + in[2];
    case Op::DotTerm:
      return convert(in[0], accumulator_of(in[0].dtype())) *
             convert(in[1], accumulator_of(in[1].dtype()));
    case Op::RandomBits:
      return threefry(in[0], in[1]);
    default:
      throw InternalError(join_text(info(op).name, " has no decomposition"));
  }
}

template <bool kHasCudnn>
// NOLINTNEXTLINE(performance-unnecessary-value-param): every pass has this signature
Graph expand_contractions(Graph graph) {
  AttentionExpander attention({multiply, all_rows});
  return rewrite(graph, [&](Graph& target, const Node& node, NodeId id) {
    const bool is_attention = node.op == Op::Attention || node.op == Op::AttentionGrad;
    if (kHasCudnn && is_attention && fits_cudnn(AttentionInputs::of({graph, id}))) return Value();
    return attention.expand(target, node, graph, id);
  });
}

template <Dialect kDialect>
// NOLINTNEXTLINE(performance-unnecessary-value-param): every pass has this signature
Graph legalize(Graph graph) {
  return rewrite(graph, [](Graph& target, const Node& node, NodeId /*id*/) -> Value {
    if (node.op == Op::Gather) return with_clamped_indices(target, node, 1);
    if (node.op == Op::Scatter) return with_clamped_indices(target, node, 2);
    if (node.op == Op::Dot) return with_one_operand_type(target, node);
    if (!is_pointwise(node.op)) return {};
    llvm::SmallVector<Value, 3> in;
    for (const NodeId operand : node.operands) in.emplace_back(target, operand);
    if (node.op == Op::Convert) return broadcast_to(cast(in[0], node.type.dtype), node.type.shape);
    if (const Value sum = without_zero_term(node, in)) return sum;
    const OpInfo& names = info(node.op);
    if (!(kDialect == Dialect::Hlo ? names.hlo : names.stablehlo).empty()) return {};
    return broadcast_to(expand_pointwise(node.op, in), node.type.shape);
  });
}

}  // namespace

Graph decompose(Graph graph, Dialect dialect, Shapes shapes) {
  run_pass("close_loops", close_loops, graph);
  for (NodeId id = 0; id < graph.size(); ++id) {
    if (loop_body(graph, graph[id]) == nullptr) continue;
    auto loop = std::make_shared<HostCall>(*graph.host_call(graph[id].ints[0]));
    loop->loop_body = std::make_shared<const Graph>(decompose(*loop->loop_body, dialect, shapes));
    graph[id].ints[0] = graph.add_host_call(std::move(loop));
  }
  // Simplify matmuls and attention before they are expanded. This also removes empty values.
  if (shapes == Shapes::Fixed) graph = optimize(std::move(graph));
  // This comes first, since attention expands into random bits and gathers, which are decomposed
  // too.
  run_pass("expand_contractions",
           dialect == Dialect::Cuda ? expand_contractions<true> : expand_contractions<false>,
           graph);
  run_pass("legalize",
           dialect == Dialect::Hlo ? legalize<Dialect::Hlo> : legalize<Dialect::StableHlo>, graph);
  run_pass("remove_dead_code", remove_dead_code, graph);
  return graph;
}

}  // namespace quickmatch::pjrt
