#include "cpu/schedule/partial_sums.h"

#include <utility>

namespace quickmatch::cpu {

void carry_partial_sums(Nest& nest, Kernel& kernel, Program& program) {
  Access partial{.strides = Dims(nest.rank(), 0)};
  int64_t size = 1;
  for (int axis = nest.rank(); axis-- > 0;) {
    if (nest.axes[axis].role == Role::Reduce) continue;
    partial.strides[axis] = size;
    size *= kernel.tile_extent(nest.axes[axis]);
  }
  const std::vector<Expr> exprs = std::exchange(nest.exprs, {});
  std::vector<ExprId> renamed;
  const size_t final_stores = nest.stores.size();
  for (Expr expr : exprs) {
    for (ExprId& arg : expr.args) arg = arg == kNone ? kNone : renamed[arg];
    renamed.push_back(nest.add(expr));
    if (expr.kind != Expr::Kind::Reduce) continue;
    partial.dtype = expr.dtype;
    partial.array =
        program.add({.kind = Array::Kind::Scratch, .bytes = size * size_of(expr.dtype)});
    kernel.zeroed.push_back(partial.array);
    renamed.back() = nest.apply(Op::Add, expr.dtype, renamed.back(), nest.load(partial));
    nest.store(partial, renamed.back());
    nest.stores.back().is_partial = true;
  }
  for (size_t index = 0; index < final_stores; ++index) {
    nest.stores[index].value = renamed[nest.stores[index].value];
  }
}

}  // namespace quickmatch::cpu
