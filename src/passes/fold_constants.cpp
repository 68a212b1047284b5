#include "passes/fold_constants.h"

#include <algorithm>
#include <cmath>

#include "ir/number.h"

namespace quickmatch {
namespace {

using Folded = std::optional<Literal>;

template <typename T>
Folded fold_ordered(Op op, T a, T b) {
  switch (op) {
    case Op::Eq:
      return a == b;
    case Op::Ne:
      return a != b;
    case Op::Lt:
      return a < b;
    case Op::Le:
      return a <= b;
    case Op::Min:
      return std::isnan(b) ? b : std::min(a, b);
    case Op::Max:
      return std::isnan(b) ? b : std::max(a, b);
    default:
      return std::nullopt;
  }
}

// A double is wide enough that rounding these results a second time, to f32, does no harm.
Folded fold_floats(Op op, double a, double b) {
  switch (op) {
    case Op::Neg:
      return -a;
    case Op::Abs:
      return std::abs(a);
    case Op::Sqrt:
      return std::sqrt(a);
    case Op::Floor:
      return std::floor(a);
    case Op::Ceil:
      return std::ceil(a);
    case Op::Trunc:
      return std::trunc(a);
    case Op::Add:
      return a + b;
    case Op::Sub:
      return a - b;
    case Op::Mul:
      return a * b;
    case Op::Div:
      return a / b;
    default:
      return fold_ordered(op, a, b);
  }
}

Folded fold_integers(Op op, bool has_sign, uint64_t a, uint64_t b) {
  switch (op) {
    case Op::Neg:
      return -a;
    case Op::Add:
      return a + b;
    case Op::Sub:
      return a - b;
    case Op::Mul:
      return a * b;
    case Op::And:
      return a & b;
    case Op::Or:
      return a | b;
    case Op::Xor:
      return a ^ b;
    default:
      return has_sign
                 ? fold_ordered<int64_t>(op, std::bit_cast<int64_t>(a), std::bit_cast<int64_t>(b))
                 : fold_ordered(op, a, b);
  }
}

Folded fold_conversion(const Node& source, DType to) {
  const double value = source.number();
  const bool is_exact = std::abs(value) < 0x1p53;
  if (!is_float(source.type.dtype)) {
    if (!is_float(to)) return source.ints[0];
    // As in PyTorch, an integer's way to a half type leads through f32.
    return is_exact ? Folded(is_half(to) ? round_to(DType::F32, value) : value) : std::nullopt;
  }
  if (!is_integer(to)) return value;
  // What a float out of range becomes is the processor's business.
  const bool fits = is_exact && (is_signed(to) || value >= 0) &&
                    wrap_to(to, static_cast<int64_t>(value)) == static_cast<int64_t>(value);
  return fits ? Folded(value) : std::nullopt;
}

Folded fold(Op op, DType to, const Node& a, const Node& b) {
  if (op == Op::Convert) return fold_conversion(a, to);
  if (is_float(a.type.dtype)) return fold_floats(op, a.number(), b.number());
  return fold_integers(op, is_signed(a.type.dtype), a.ints[0], b.ints[0]);
}

}  // namespace

Value fold_constants(Graph& graph, const Node& node) {
  const auto is_constant = [&](NodeId id) { return graph[id].op == Op::Constant; };
  if (!std::ranges::all_of(node.operands, is_constant)) return {};
  const Folded result =
      fold(node.op, node.type.dtype, graph[node.operands.front()], graph[node.operands.back()]);
  return result ? constant(graph, node.type.dtype, *result) : Value();
}

}  // namespace quickmatch
