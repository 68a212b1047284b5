#include "cpu/schedule/tile_sizes.h"

#include <llvm/ADT/STLExtras.h>

#include <algorithm>
#include <bit>
#include <numeric>

#include "support/rounding.h"

namespace quickmatch::cpu {

AxisList list_of(const Nest& nest, AxisSet set) {
  AxisList list;
  for (int axis = 0; axis < nest.rank(); ++axis) {
    if (set & only(axis)) list.push_back(axis);
  }
  return list;
}

int64_t part_size(int64_t extent, int64_t limit, int64_t unit, int64_t multiple) {
  const int64_t parts = round_up(divide_up(extent, std::max(unit, limit / unit * unit)), multiple);
  const auto size_for = [&](int64_t count) {
    return std::min(extent, round_up(divide_up(extent, count), unit));
  };
  // Rounding to units leaves some of many threads a part fewer. Smaller parts may share out better.
  constexpr int64_t kManyThreads = 8;
  constexpr int64_t kMaxRounds = 12;
  constexpr double kWorthwhile = 0.95;
  const auto longest_share = [&](int64_t size) {
    return divide_up(divide_up(extent, size), multiple) * size;
  };
  int64_t best = size_for(parts);
  const int64_t most = multiple < kManyThreads ? 0 : std::min(3 * parts, kMaxRounds * multiple);
  for (int64_t count = parts + multiple; count <= most; count += multiple) {
    if (longest_share(size_for(count)) < share_of(longest_share(best), kWorthwhile))
      best = size_for(count);
  }
  return best;
}

void fit_tile(Dims& sizes, DimsRef extents, DimsRef units, const AxisList& axes, int64_t points,
              int64_t multiple) {
  int64_t outer = 1;
  for (const int axis : axes) outer *= extents[axis];
  bool is_split = false;
  for (const int axis : llvm::reverse(axes)) {
    outer /= extents[axis];
    const int64_t needed = multiple / std::gcd(multiple, outer);
    if (is_split) {
      sizes[axis] = std::min(units[axis], extents[axis]);
    } else if (points >= extents[axis] && (outer > 1 || needed == 1)) {
      sizes[axis] = extents[axis];
      points /= extents[axis];
    } else {
      sizes[axis] = part_size(extents[axis], points, units[axis], needed);
      is_split = true;
    }
  }
}

int64_t task_count(double cycles, const Machine& machine) {
  const Tuning::Threads& tuning = machine.tuning().threads;
  const int threads = tuning.for_work(cycles, machine.threads);
  if (threads == 1) return 1;
  const auto rounds = static_cast<int64_t>(cycles / (tuning.task_cycles * threads));
  return threads * std::clamp<int64_t>(rounds, 1, tuning.max_tasks);
}

int64_t tile_unit(const Nest& nest, int axis, const Tuning& tuning) {
  if (nest.axes[axis].loop == Loop::Vector) {
    const int columns = nest.schedule.columns();
    if (nest.has_reduction() || nest.schedule.rows > 1) return columns;
    // A scatter's columns may be all that threads can share.
    const bool is_serial = nest.axes_with(Role::Serial) != 0;
    return std::lcm(
        is_serial ? tuning.pointwise.serial_split_multiple : tuning.pointwise.split_multiple,
        columns);
  }
  if (nest.axes[axis].loop > Loop::Vector) return nest.axes[axis].extent;
  if (nest.schedule.dot && axis + std::popcount(nest.unrolled_axes()) + 1 == nest.rank()) {
    return nest.schedule.words_per_step;
  }
  const AxisSet rows = nest.axes_with(Loop::Row);
  if (nest.schedule.taps > 0) {
    if (axis + 1 == nest.rank()) return nest.schedule.taps;
    if (only(axis) == std::bit_floor(rows)) return nest.schedule.rows;
  }
  if (nest.axes[axis].loop != Loop::Row) return 1;
  if (rows == only(axis)) return nest.schedule.rows;
  if (nest.schedule.uses_matrix_unit()) {
    return std::bit_floor(rows) == only(axis) ? nest.schedule.rows / 2 : 1;
  }
  // A transposed load runs on from one Row axis into the next, so the inner ones stay whole.
  const bool is_inner = (rows & (only(axis) - 1)) != 0;
  return is_inner && !nest.has_reduction() ? nest.axes[axis].extent : 1;
}

}  // namespace quickmatch::cpu
