#include "cpu/schedule/transpose_loads.h"

#include <algorithm>
#include <bit>

namespace quickmatch::cpu {
namespace {

// The axes along which the access is one contiguous run. Short axes are flattened with those that
// continue them, as long as they are never tiled.
AxisSet contiguous_axes(const Nest& nest, const Access& access, const Tuning::Transpose& tuning) {
  AxisSet axes = 0;
  for (int64_t run = 1; run < tuning.run_vectors * nest.schedule.lanes;) {
    const auto axis =
        static_cast<int>(std::ranges::find(access.strides, run) - access.strides.begin());
    if (axis == nest.rank() || axis == nest.vector_axis()) break;
    if (axes != 0 && run * nest.axes[axis].extent > tuning.max_run) break;
    axes |= only(axis);
    run *= nest.axes[axis].extent;
    if (nest.axes[axis].tile != kNone) break;
  }
  return axes;
}

}  // namespace

void transpose_loads(Nest& nest, const Tuning& tuning) {
  const int column = nest.vector_axis();
  const int lanes = nest.schedule.lanes;
  if (nest.axes_with(Role::Serial) != 0 || !std::has_single_bit<unsigned>(lanes)) return;
  for (const Expr& expr : nest.exprs) {
    if (expr.kind != Expr::Kind::Load) continue;
    Access& access = nest.accesses[expr.value];
    if (access.strides[column] == 0 || access.strides[column] == 1 || access.panel_axis != kNone ||
        nest.reuse(access) >= tuning.packing.min_reuse ||
        nest.is_indirect(static_cast<int32_t>(expr.value))) {
      continue;
    }
    const AxisSet rows = contiguous_axes(nest, access, tuning.transpose);
    if (rows == 0 || nest.points(rows) < share_of(lanes, tuning.transpose.min_fill)) continue;
    if (nest.axes_with(Loop::Row) == 0) nest.set_rows(rows, lanes);
    const auto same_order = [&](const Access& other) {
      for (int axis = 0; axis < nest.rank(); ++axis) {
        if ((rows & only(axis)) && other.strides[axis] != access.strides[axis]) return false;
      }
      return true;
    };
    access.is_transposed = nest.axes_with(Loop::Row) == rows &&
                           std::ranges::all_of(nest.accesses, [&](const Access& other) {
                             return !other.is_transposed || same_order(other);
                           });
  }
  // The inner loop follows the contiguous axis of whichever side has more arrays.
  const auto transposed = std::ranges::count_if(nest.accesses, &Access::is_transposed);
  nest.schedule.rows_inside =
      transposed > 0 && transposed >= std::ssize(nest.accesses) - transposed;
}

}  // namespace quickmatch::cpu
