#include "cpu/codegen/frame.h"

#include <bit>

namespace quickmatch::cpu {

bool is_fixed_stride(const Nest& nest, const Access& access, int axis) {
  const int64_t stride = access.strides[axis];
  if (stride == 0) return true;
  const AxisSet unrolled = nest.unrolled_axes();
  if (access.panel_axis != kNone) {
    return (unrolled & only(axis)) ||
           (stride == access.panel_width * access.fields && axis != access.panel_axis);
  }
  if (nest.axes[axis].loop == Loop::Vector && !access.is_write && is_shuffled_stride(stride))
    return true;
  // Steps within the unrolled axes, and over them, become displacements.
  return stride > 0 && stride <= nest.points(unrolled);
}

bool is_fixed_constant(const Nest& nest, const Expr& constant) {
  // With unrolled axes, integers are the shifts and masks that take words apart.
  if (is_integer(constant.dtype) && nest.unrolled_axes() != 0) return true;
  const double value = is_float(constant.dtype) ? std::bit_cast<double>(constant.value)
                                                : static_cast<double>(constant.value);
  return value == 0 || value == 1 || value == -1;
}

bool is_fixed_address(const Nest& nest, const Access& access) {
  return access.array == kNone && access.offset == 0 && nest.unrolled_axes() != 0;
}

std::string code_key(const Nest& nest) {
  const size_t entries =
      1 + nest.axes.size() + nest.accesses.size() + nest.exprs.size() + nest.stores.size();
  std::string key(entries * 20 + 2 * nest.accesses.size() * nest.axes.size(), 0);  // room enough
  char* next = key.data();
  const auto bytes = [&](auto... values) { ((*next++ = static_cast<char>(values)), ...); };
  const auto shorts = [&](auto... values) { (bytes(values, values >> 8), ...); };
  const Schedule& schedule = nest.schedule;
  bytes(nest.rank(), schedule.lanes, schedule.vectors, schedule.rows,
        schedule.rows_inside && !nest.has_reduction(), schedule.interleaves_rows,
        schedule.prefetches, schedule.dot.is_emulated, schedule.words_per_step, schedule.taps,
        schedule.taps_per_row);
  shorts(nest.accesses.size(), nest.exprs.size(), schedule.stream_distance);
  for (const Axis& axis : nest.axes)
    bytes(axis.role, axis.loop, is_unrolled(axis.loop) ? axis.extent : 0);
  for (const Access& access : nest.accesses) {
    bytes(access.dtype, access.array == kNone, is_fixed_address(nest, access), access.panel_axis,
          access.panel_width, access.fields, access.table_size, access.is_transposed);
    for (int axis = 0; axis < nest.rank(); ++axis) {
      shorts(is_fixed_stride(nest, access, axis) ? access.strides[axis] : INT16_MIN);
    }
  }
  for (const Expr& expr : nest.exprs) {
    bytes(expr.kind, expr.op, expr.dtype);
    shorts(expr.args[0], expr.args[1], expr.args[2]);
    if (expr.has_access()) shorts(expr.value);
    if (expr.kind != Expr::Kind::Constant) continue;
    const bool is_fixed = is_fixed_constant(nest, expr);
    bytes(is_fixed);
    if (is_fixed) shorts(expr.value, expr.value >> 16, expr.value >> 32, expr.value >> 48);
  }
  for (const Store& store : nest.stores) {
    shorts(store.access, store.value, store.indirect);
    bytes(store.is_partial);
  }
  key.resize(next - key.data());
  if (schedule.dot) key += schedule.dot->name;
  return key;
}

void append_frame(const Nest& nest, std::vector<int64_t>& words) {
  words.insert(words.end(),
               {1, 0, 0,
                nest.schedule.rows_inside ? nest.schedule.panels_per_run * nest.schedule.columns()
                                          : nest.points()});
  for (const Axis& axis : nest.axes) words.insert(words.end(), {0, axis.extent});
  for (const Access& access : nest.accesses) words.push_back(access.bytes(access.offset));
  for (const Access& access : nest.accesses) {
    for (const int64_t stride : access.strides) words.push_back(access.bytes(stride));
  }
  for (const Expr& expr : nest.exprs) {
    if (expr.kind == Expr::Kind::Constant && !is_fixed_constant(nest, expr))
      words.push_back(expr.value);
  }
}

}  // namespace quickmatch::cpu
