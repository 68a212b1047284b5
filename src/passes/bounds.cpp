#include "passes/bounds.h"

#include <algorithm>

#include "ir/number.h"

namespace quickmatch {
namespace {

bool has_bounds(DType dtype) { return is_integer(dtype) && dtype != DType::U64; }

Bounds hull(Bounds a, Bounds b) { return {std::min(a.min, b.min), std::max(a.max, b.max)}; }

// For a function that is monotonic in each operand, and returns whether it overflowed.
template <typename Function>
std::optional<Bounds> at_corners(Bounds a, Bounds b, Function overflows) {
  std::optional<Bounds> result;
  for (const int64_t x : {a.min, a.max}) {
    for (const int64_t y : {b.min, b.max}) {
      int64_t value = 0;
      if (overflows(x, y, &value)) return std::nullopt;
      result = hull(result.value_or(Bounds{value, value}), {value, value});
    }
  }
  return result;
}

// As if integers had no limit.
std::optional<Bounds> of_binary(Op op, Bounds a, Bounds b) {
  using Word = int64_t;
  switch (op) {
    case Op::Add:
      return at_corners(a, b,
                        [](Word x, Word y, Word* z) { return __builtin_add_overflow(x, y, z); });
    case Op::Sub:
      return at_corners(a, b,
                        [](Word x, Word y, Word* z) { return __builtin_sub_overflow(x, y, z); });
    case Op::Mul:
      return at_corners(a, b,
                        [](Word x, Word y, Word* z) { return __builtin_mul_overflow(x, y, z); });
    case Op::Min:
      return Bounds{std::min(a.min, b.min), std::min(a.max, b.max)};
    case Op::Max:
      return Bounds{std::max(a.min, b.min), std::max(a.max, b.max)};
    case Op::And:
      if (a.min < 0 && b.min < 0) return std::nullopt;
      return Bounds{0, std::min(a.min < 0 ? b.max : a.max, b.min < 0 ? a.max : b.max)};
    case Op::Shr:
      if (!Bounds{0, 63}.contains(b)) return std::nullopt;
      return at_corners(a, b, [](Word x, Word y, Word* z) {
        *z = x >> y;
        return false;
      });
    default:
      return std::nullopt;
  }
}

}  // namespace

Bounds Bounds::of(DType dtype) { return {least_integer(dtype), greatest_integer(dtype)}; }

std::optional<Bounds> BoundsAnalysis::of(Value x) {
  if (!has_bounds(x.dtype())) return std::nullopt;
  for (auto id = static_cast<NodeId>(bounds_.size()); id <= x.id(); ++id) {
    const Node& node = x.graph()[id];
    bounds_.push_back(has_bounds(node.type.dtype) ? compute(x.graph(), node) : Bounds());
  }
  return bounds_[x.id()];
}

Bounds BoundsAnalysis::compute(const Graph& graph, const Node& node) const {
  const auto operand = [&](int index) { return bounds_[node.operands[index]]; };
  std::optional<Bounds> found;
  if (node.op == Op::Constant) {
    found = {node.ints[0], node.ints[0]};
  } else if (node.op == Op::Iota) {
    found = {0, std::max<int64_t>(node.type.shape[0] - 1, 0)};
  } else if (node.op == Op::Sort) {
    found = {0, std::max<int64_t>(graph[node.operands[0]].type.shape[1] - 1, 0)};
  } else if (node.op == Op::View) {
    found = operand(0);
  } else if (node.op == Op::Convert) {
    if (has_bounds(graph[node.operands[0]].type.dtype)) found = operand(0);
  } else if (node.op == Op::Select) {
    found = hull(operand(1), operand(2));
  } else if (node.op == Op::Concat) {
    found = operand(0);
    for (const NodeId part : node.operands) found = hull(*found, bounds_[part]);
  } else if (is_pointwise(node.op) && node.operands.size() == 2) {
    found = of_binary(node.op, operand(0), operand(1));
  }
  // A result that does not fit wraps around, and may then be anything.
  const Bounds whole = Bounds::of(node.type.dtype);
  return found && whole.contains(*found) ? *found : whole;
}

}  // namespace quickmatch
