#include "cpu/ir/matmul.h"

#include <algorithm>

namespace quickmatch::cpu {

Matmul match_matmul(const Nest& nest, int column) {
  Matmul matmul;
  if (column == kNone || !nest.has_reduction()) return matmul;
  const AxisSet mapped = nest.axes_with(Role::Map);
  if (const std::optional<DotSum> dot = match_dot_sum(nest)) {
    const std::vector<AxisSet> varies = nest.variation();
    matmul = {largest_load(nest, dot->b), largest_load(nest, dot->a),
              mapped & varies[dot->a] & ~varies[dot->b]};
    const bool is_column = (varies[dot->b] & ~varies[dot->a] & only(column)) != 0;
    if (is_column && matmul.panel != kNone && matmul.broadcast != kNone) return matmul;
    matmul = {};
  }
  int64_t broadcast_points = 0;
  for (const Expr& expr : nest.exprs) {
    if (expr.kind != Expr::Kind::Load) continue;
    const auto index = static_cast<int32_t>(expr.value);
    const AxisSet indirect = expr.args[0] == kNone ? 0 : nest.variation()[expr.args[0]];
    const AxisSet moves = nest.accesses[index].axes() | indirect;
    if ((moves & ~mapped) == 0 || (indirect & only(column))) continue;
    if (!(moves & only(column))) {
      if (nest.points(moves) <= broadcast_points) continue;
      matmul.broadcast = index;
      broadcast_points = nest.points(moves);
    } else {
      if (matmul.panel != kNone && nest.points(mapped & ~moves) <= nest.points(matmul.rows))
        continue;
      matmul.panel = index;
      matmul.rows = mapped & ~moves;
    }
    matmul.is_gathered |= indirect != 0;
  }
  return matmul;
}

std::optional<DotSum> match_dot_sum(const Nest& nest) {
  DotSum dot;
  for (ExprId id = 0; id < std::ssize(nest.exprs); ++id) {
    if (nest.exprs[id].kind != Expr::Kind::Reduce) continue;
    if (dot.sum != kNone || nest.exprs[id].op != Op::Add) return std::nullopt;
    dot.sum = id;
  }
  if (dot.sum == kNone) return std::nullopt;
  const auto is = [&](Op op) {
    return nest.exprs[dot.term].kind == Expr::Kind::Apply && nest.exprs[dot.term].op == op;
  };
  dot.term = nest.exprs[dot.sum].args[0];
  if (is(Op::Mul)) {
    dot.scale = nest.exprs[dot.term].args[1];
    dot.term = nest.exprs[dot.term].args[0];
    if (is(Op::Convert)) dot.term = nest.exprs[dot.term].args[0];
  }
  if (!is(Op::DotTerm)) return std::nullopt;
  dot.a = nest.exprs[dot.term].args[0];
  dot.b = nest.exprs[dot.term].args[1];
  return dot;
}

std::optional<StreamedMatmul> match_streamed_matmul(const Nest& nest, int64_t max_rows) {
  const auto is_sum = [](const Expr& expr) { return expr.kind == Expr::Kind::Reduce; };
  if (std::ranges::count_if(nest.exprs, is_sum) != 1) return std::nullopt;
  ExprId term = std::ranges::find_if(nest.exprs, is_sum)->args[0];
  while (nest.exprs[term].op == Op::Select) term = nest.exprs[term].args[1];
  if (nest.exprs[term].op != Op::Mul) return std::nullopt;
  std::array<int32_t, 2> operands{};
  for (const int side : {0, 1}) {
    const Expr* factor = &nest.exprs[nest.exprs[term].args[side]];
    if (factor->op == Op::Convert) factor = &nest.exprs[factor->args[0]];
    if (!factor->is_load()) return std::nullopt;
    operands[side] = static_cast<int32_t>(factor->value);
  }
  const AxisSet mapped = nest.axes_with(Role::Map);
  const AxisSet small = nest.axes_of(operands[0]);
  const AxisSet large = nest.axes_of(operands[1]);
  const bool is_matmul = (mapped & large & ~small) != 0 && (mapped & small & large) != 0;
  if (!is_matmul || nest.points(mapped & ~large) > max_rows ||
      nest.points(large) <= nest.points(small))
    return std::nullopt;
  Window window = nest.window(nest.accesses[operands[1]]);
  for (int axis = 0; axis < window.rank(); ++axis) {
    if (window.strides[axis] == 0) window.shape[axis] = 1;
  }
  if (!window.is_injective()) return std::nullopt;  // a convolution's sliding window
  return StreamedMatmul{operands[1], mapped & ~large};
}

int32_t largest_load(const Nest& nest, ExprId root) {
  const std::vector<bool> is_input = nest.inputs_of(root);
  int32_t largest = kNone;
  for (ExprId id = 0; id <= root; ++id) {
    const Expr& expr = nest.exprs[id];
    if (!is_input[id] || !expr.is_load() || expr.is_indirect()) continue;
    const auto access = static_cast<int32_t>(expr.value);
    if (largest == kNone ||
        nest.reuse(nest.accesses[access]) < nest.reuse(nest.accesses[largest])) {
      largest = access;
    }
  }
  return largest;
}

}  // namespace quickmatch::cpu
