#include "cpu/codegen/frame.h"

#include <bit>

namespace quickmatch::cpu {

bool is_fixed_stride(const Nest& nest, const Access& access, int axis) {
  const int64_t stride = access.strides[axis];
  if (access.panel_axis == kNone) return stride == 0 || stride == 1;
  const bool is_row_panel = nest.axes[access.panel_axis].loop == Loop::Row;
  const int width = is_row_panel ? nest.schedule.rows : nest.schedule.columns();
  return stride == 0 || (stride == width && axis != access.panel_axis);
}

bool is_fixed_constant(const Expr& constant) {
  const double value = is_float(constant.dtype) ? std::bit_cast<double>(constant.value)
                                                : static_cast<double>(constant.value);
  return value == 0 || value == 1 || value == -1;
}

std::string code_key(const Nest& nest) {
  const size_t entries =
      1 + nest.axes.size() + nest.accesses.size() + nest.exprs.size() + nest.stores.size();
  std::string key(entries * 16 + nest.accesses.size() * nest.axes.size(), 0);  // room enough
  char* next = key.data();
  const auto bytes = [&](auto... values) { ((*next++ = static_cast<char>(values)), ...); };
  const auto ids = [&](auto... values) { (bytes(values, values >> 8), ...); };
  const Schedule& schedule = nest.schedule;
  bytes(nest.rank(), schedule.lanes, schedule.vectors, schedule.rows,
        schedule.rows_inside && !nest.has_reduction(), schedule.interleaves_rows,
        schedule.prefetches);
  ids(nest.accesses.size(), nest.exprs.size());
  for (const Axis& axis : nest.axes) bytes(axis.role, axis.loop);
  for (const Access& access : nest.accesses) {
    bytes(access.dtype, access.array == kNone, access.panel_axis, access.is_transposed);
    for (int axis = 0; axis < nest.rank(); ++axis) {
      bytes(is_fixed_stride(nest, access, axis) ? access.strides[axis] : -1);
    }
  }
  for (const Expr& expr : nest.exprs) {
    bytes(expr.kind, expr.op, expr.dtype);
    ids(expr.args[0], expr.args[1], expr.args[2]);
    if (expr.has_access()) ids(expr.value);
    if (expr.kind != Expr::Kind::Constant) continue;
    bytes(is_fixed_constant(expr));
    if (is_fixed_constant(expr)) ids(expr.value, expr.value >> 48);
  }
  for (const Store& store : nest.stores) {
    ids(store.access, store.value, store.indirect);
    bytes(store.is_partial);
  }
  key.resize(next - key.data());
  return key;
}

void append_frame(const Nest& nest, std::vector<int64_t>& words) {
  words.insert(words.end(),
               {1, 0, 0, nest.schedule.rows_inside ? nest.schedule.columns() : nest.points()});
  for (const Axis& axis : nest.axes) words.insert(words.end(), {0, axis.extent});
  for (const Access& access : nest.accesses) words.push_back(access.offset * address_unit(access));
  for (const Access& access : nest.accesses) {
    for (const int64_t stride : access.strides) words.push_back(stride * address_unit(access));
  }
  for (const Expr& expr : nest.exprs) {
    if (expr.kind == Expr::Kind::Constant && !is_fixed_constant(expr)) words.push_back(expr.value);
  }
}

}  // namespace quickmatch::cpu
