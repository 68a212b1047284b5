#include "cpu/schedule/prefetch.h"

#include <algorithm>

#include "support/rounding.h"

namespace quickmatch::cpu {

void plan_prefetch(Kernel& kernel, const Program& program, const Tuning& tuning) {
  Nest& nest = kernel.stages[0];
  if (kernel.stages.size() > 1 || !nest.maps_lanes() ||
      nest.points(nest.axes_with(Role::Reduce)) < tuning.prefetch.min_terms) {
    return;
  }
  const Matmul matmul = match_matmul(nest, nest.vector_axis());
  if (matmul.rows == 0 || matmul.broadcast == kNone || matmul.is_gathered ||
      nest.schedule.taps > 0 || nest.schedule.stream_distance > 0)
    return;
  if ((nest.axes_with(Loop::Block) | nest.axes_with(Loop::Unrolled)) != 0 ||
      (nest.schedule.dot && nest.schedule.dot->side() > 1))
    return;
  const Access& panel = nest.accesses[matmul.panel];
  if (nest.schedule.dot && panel.panel_axis == kNone) return;  // it is packed tile by tile
  const Array::Kind kind = program.arrays[panel.array].kind;
  if (kind != Array::Kind::Prepacked && kind != Array::Kind::Argument) return;

  nest.schedule.prefetches = true;  // even with nothing to fetch, so that the code is the same

  // The grid's leading axes must be the outermost of the weights, and pick one block of them.
  const int64_t elements = nest.points(panel.axes());
  int64_t block = elements;
  for (int grid_axis = 0; grid_axis + kernel.sequential_axes < std::ssize(kernel.tile);
       ++grid_axis) {
    const int axis = nest.axis_tiled_by(grid_axis);
    if (panel.strides[axis] * kernel.extents[grid_axis] != block) break;
    block = panel.strides[axis] * kernel.tile[grid_axis];
  }
  const int64_t strips = divide_up(nest.points(matmul.rows), nest.schedule.rows);
  if (block == elements || strips > tuning.prefetch.max_strips) return;
  int64_t tiles = 1;
  for (size_t axis = 0; axis < kernel.tile.size(); ++axis) {
    tiles *= divide_up(kernel.extents[axis], kernel.tile[axis]);
  }
  const int64_t size = size_of(panel.dtype);
  kernel.prefetch = {panel.array, (panel.offset + block) * size,
                     round_up(elements, block) * size / tiles,
                     divide_up(nest.schedule.columns() * panel.fields * size, strips)};
}

}  // namespace quickmatch::cpu
