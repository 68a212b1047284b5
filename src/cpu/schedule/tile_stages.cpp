#include "cpu/schedule/tile_stages.h"

#include <llvm/ADT/STLExtras.h>

#include <algorithm>
#include <numeric>

#include "cpu/schedule/tile_sizes.h"
#include "support/rounding.h"

namespace quickmatch::cpu {

void tile_stages(Kernel& kernel, const Machine& machine) {
  const Tuning::Stages& tuning = machine.tuning().stages;
  const auto rank = static_cast<int>(kernel.extents.size());
  const int threads = machine.tuning().threads.for_work(kernel.cycles, machine.threads);
  Dims units(rank, 1);
  int64_t point_bytes = 1;
  int64_t min_points = 1;
  int64_t max_points = product(kernel.extents);
  bool can_split_strips = true;
  for (const Nest& nest : kernel.stages) {
    const AxisSet tiled = nest.tiled_axes();
    int innermost = 0;
    for (const int axis : list_of(nest, tiled)) {
      const int grid_axis = nest.axes[axis].tile;
      const int64_t own_unit = tile_unit(nest, axis, machine.tuning());
      const int64_t unit = std::lcm(units[grid_axis], own_unit);
      // Panels, transposed squares and a matrix unit's tiles cannot start just anywhere.
      const bool is_required =
          llvm::any_of(nest.accesses,
                       [&](const Access& access) {
                         return access.panel_axis == axis || access.is_transposed;
                       }) ||
          nest.schedule.uses_matrix_unit();
      if (is_required || unit * threads <= kernel.extents[grid_axis]) {
        units[grid_axis] = unit;
      }
      can_split_strips &= !is_required || own_unit == 1;
      if (grid_axis == rank - 1) innermost = axis;
    }
    for (const Store& store : nest.stores) {
      const Access& access = nest.accesses[store.access];
      point_bytes += nest.points(access.axes() & ~tiled) * size_of(access.dtype);
    }
    const AxisSet rows = nest.axes_with(Loop::Row);
    const int64_t rows_per_point = nest.points(rows & ~tiled);
    if (nest.axes[innermost].loop == Loop::Row) {
      min_points = std::max(min_points, tuning.min_strips * nest.schedule.rows / rows_per_point);
    }
    if (rows & tiled) max_points = std::min(max_points, kMaxTileRows / rows_per_point);
  }
  const int64_t tasks = task_count(kernel.cycles, machine);
  // A few strips of rows cannot be shared out evenly, and each would read the weights again.
  if (const int64_t share = divide_up(kernel.extents[0], threads);
      rank == 1 && tasks > 1 && share <= std::min(min_points, max_points) && can_split_strips) {
    kernel.tile = {share};
    return;
  }
  const int64_t cached_points = share_of(machine.target.l2_bytes, tuning.tile_l2) / point_bytes;
  const int64_t all = product(kernel.extents);
  const int64_t task_points = std::max(divide_up(all, tasks), std::min(min_points, all / threads));
  const int64_t points = std::min({std::max(min_points, cached_points), max_points, task_points});
  AxisList axes(rank);
  std::iota(axes.begin(), axes.end(), 0);
  kernel.tile = kernel.extents;
  fit_tile(kernel.tile, kernel.extents, units, axes, points, threads);
}

}  // namespace quickmatch::cpu
