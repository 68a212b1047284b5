#include "cpu/schedule/tile_nest.h"

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <numeric>

#include "support/rounding.h"

namespace quickmatch::cpu {
namespace {

using AxisList = llvm::SmallVector<int, 6>;  // outermost first

constexpr int64_t kTasksPerThread = 8;  // so that a thread which falls behind can be helped
constexpr int64_t kLongestSum = 1024;   // terms added in one chain, before a carry takes over
constexpr int64_t kMostStreams = 22;    // runs of lines that the hardware prefetches at once
constexpr int64_t kWholeLines = 64;     // elements, so that threads do not share cache lines

AxisList list_of(const Nest& nest, AxisSet set) {
  AxisList list;
  for (int axis = 0; axis < nest.rank(); ++axis) {
    if (set & only(axis)) list.push_back(axis);
  }
  return list;
}

// Equal parts, or nearly: as few as leave each at most `limit` long, in whole units.
int64_t part_size(int64_t extent, int64_t limit, int64_t unit, int64_t multiple = 1) {
  const int64_t parts = round_up(divide_up(extent, std::max(unit, limit / unit * unit)), multiple);
  return std::min(extent, round_up(divide_up(extent, parts), unit));
}

// Sizes for `axes` that hold about `points` together: inner axes whole, one in parts, outer ones a
// point at a time. The number of tiles is made a multiple of `multiple` where that is possible.
void fill(Dims& sizes, DimsRef extents, DimsRef units, const AxisList& axes, int64_t points,
          int64_t multiple = 1) {
  int64_t outer = 1;
  for (const int axis : axes) outer *= extents[axis];
  bool is_cut = false;
  for (const int axis : llvm::reverse(axes)) {
    outer /= extents[axis];
    const int64_t needed = multiple / std::gcd(multiple, outer);
    if (is_cut) {
      sizes[axis] = std::min(units[axis], extents[axis]);
    } else if (points >= extents[axis] && (outer > 1 || needed == 1)) {
      sizes[axis] = extents[axis];
      points /= extents[axis];
    } else {
      sizes[axis] = part_size(extents[axis], points, units[axis], needed);
      is_cut = true;
    }
  }
}

int64_t task_count(double cycles, const Machine& machine) {
  if (machine.threads == 1 || cycles < kParallelCycles) return 1;
  const auto rounds = static_cast<int64_t>(cycles / (4 * kParallelCycles * machine.threads));
  return machine.threads * std::clamp<int64_t>(rounds, 1, kTasksPerThread);
}

// What the ranges of an axis must be multiples of, to keep register tiles and panels whole.
int64_t unit_of(const Nest& nest, int axis) {
  if (nest.axes[axis].loop == Loop::Vector) {
    const int columns = nest.schedule.columns();
    return nest.has_reduction() || nest.schedule.rows > 1 ? columns
                                                          : std::lcm(kWholeLines, columns);
  }
  const AxisSet rows = nest.axes_with(Loop::Row);
  if (nest.axes[axis].loop != Loop::Row) return 1;
  if (rows == only(axis)) return nest.schedule.rows;
  // A transposed load runs on from one Row axis into the next, so the inner ones stay whole.
  const bool is_inner = (rows & (only(axis) - 1)) != 0;
  return is_inner && !nest.has_reduction() ? nest.axes[axis].extent : 1;
}

// Tiles one nest: a block of a product's panel operand stays in the second-level cache while rows
// stream past it. Any other nest is simply cut into even shares.
class NestTiler {
 public:
  NestTiler(Kernel& kernel, llvm::ArrayRef<PackRequest> packs, const Machine& machine)
      : kernel_(kernel), nest_(kernel.stages[0]), packs_(packs), machine_(machine) {
    for (int axis = 0; axis < nest_.rank(); ++axis) {
      extents_.push_back(nest_.axes[axis].extent);
      units_.push_back(unit_of(nest_, axis));
    }
    sizes_ = extents_;
  }

  void run() {
    const int column = nest_.vector_axis();
    const bool maps_lanes = nest_.maps_lanes();
    Product product = maps_lanes ? find_product(nest_, column) : Product{};
    if (product.rows != 0 && nest_.points(product.rows) < 2 * nest_.schedule.rows &&
        !is_packed(product.panel) && walks_down_columns(product.panel)) {
      product.rows = 0;  // so few reuse nothing, and are bound by the order in which memory is read
    }
    AxisList order = list_of(nest_, nest_.axes_with(Role::Map));
    AxisList reduced = list_of(nest_, nest_.axes_with(Role::Reduce));
    if (column == kNone || maps_lanes) cut_reduction(reduced, product);
    if (product.rows != 0) {
      cut_product(order, column, product);
    } else {
      cut_evenly(order);
    }
    for (const int axis : order) add_to_grid(axis);
    const size_t parallel_axes = kernel_.extents.size();
    for (const int axis : reduced) add_to_grid(axis);
    kernel_.sequential_axes = static_cast<int>(kernel_.extents.size() - parallel_axes);
  }

 private:
  bool is_packed(int32_t access) const {
    return std::ranges::find(packs_, access, &PackRequest::access) != packs_.end();
  }

  int64_t tile_points(AxisSet set) const {
    int64_t points = 1;
    for (const int axis : list_of(nest_, set)) points *= sizes_[axis];
    return points;
  }

  int64_t tile_count(AxisSet set) const {
    int64_t count = 1;
    for (const int axis : list_of(nest_, set)) count *= divide_up(extents_[axis], sizes_[axis]);
    return count;
  }

  bool is_carried() const { return tile_count(nest_.axes_with(Role::Reduce)) > 1; }

  void add_to_grid(int axis) {
    if (sizes_[axis] == extents_[axis]) return;
    nest_.axes[axis].tile = static_cast<int8_t>(kernel_.extents.size());
    kernel_.extents.push_back(extents_[axis]);
    kernel_.tile.push_back(sizes_[axis]);
  }

  // How far an access goes in one step along an axis. A shift may take it anywhere.
  int64_t step_bytes(int32_t index, int axis) const {
    const Access& access = nest_.accesses[index];
    const bool jumps = access.strides[axis] == 0 && (nest_.axes_of(index) & only(axis));
    return jumps ? INT64_MAX : std::abs(access.strides[axis]) * size_of(access.dtype);
  }

  // Whether each step of the sum goes to a far line of an array that is too large for the cache.
  bool walks_down_columns(int32_t access) const {
    constexpr int64_t kFarBytes = 1024;
    return step_bytes(access, nest_.rank() - 1) >= kFarBytes &&
           nest_.points(nest_.axes_of(access)) * size_of(nest_.accesses[access].dtype) >
               machine_.target.l2_bytes;
  }

  // Long sums are taken in ranges, both for the cache's sake and for accuracy's.
  void cut_reduction(AxisList& reduced, const Product& product) {
    const bool only_adds = std::ranges::all_of(nest_.exprs, [](const Expr& expr) {
      return expr.kind != Expr::Kind::Reduce || expr.op == Op::Add;
    });
    const bool is_deep = product.rows != 0 && !is_packed(product.broadcast);
    const int64_t terms = nest_.points(nest_.axes_with(Role::Reduce));
    int64_t longest = is_deep ? 2 * kLongestSum : kLongestSum;
    if (product.rows == 0 && terms > 4 * kLongestSum) {
      longest = static_cast<int64_t>(std::sqrt(terms));  // two chains of equal length err least
    } else if (product.rows == 0 && product.panel != kNone && walks_down_columns(product.panel)) {
      longest = kMostStreams;
    }
    if (!only_adds || terms <= longest) return;
    if (product.panel != kNone) {
      std::ranges::stable_sort(reduced, std::greater(),
                               [&](int axis) { return step_bytes(product.panel, axis); });
    }
    fill(sizes_, extents_, units_, reduced, longest * 3 / 4);
  }

  void cut_evenly(const AxisList& mapped) {
    const int64_t tasks = task_count(kernel_.cycles, machine_);
    int64_t points = divide_up(nest_.points(nest_.axes_with(Role::Map)), tasks);
    // Scratch must stay small, and narrow columns of every row are slow to walk.
    if (is_carried()) points = std::min(points, machine_.target.l1_bytes / 8);
    const AxisList rows = list_of(nest_, nest_.axes_with(Loop::Row));
    const int column = nest_.vector_axis();
    if (nest_.maps_lanes() && rows.empty()) {
      points = std::max(points, divide_up(extents_[column], machine_.threads));
    }
    fill(sizes_, extents_, units_, mapped, points, tasks > 1 ? machine_.threads : 1);
    if (!rows.empty() && !nest_.has_reduction()) {
      // A transposition works in blocks that are long both ways.
      constexpr int64_t kSide = 256;
      sizes_[column] = part_size(extents_[column], kSide, units_[column]);
      fill(sizes_, extents_, units_, rows, std::clamp(points / sizes_[column], kSide / 4, kSide));
    }
  }

  void cut_product(AxisList& order, int column, const Product& product) {
    const AxisSet rows = nest_.axes_with(Loop::Row);
    const AxisSet others = nest_.axes_with(Role::Map) & ~rows & ~only(column);
    const int64_t depth_bytes = tile_points(nest_.axes_with(Role::Reduce)) *
                                std::max<int64_t>(4, size_of(nest_.accesses[product.panel].dtype));
    // With few rows, the next block arrives while this one is in use, and both must fit.
    const bool streams = nest_.points(rows) <= kFewRows && packs_.empty();
    const int64_t budget = machine_.target.l2_bytes / (streams ? 4 : 2);
    const int64_t tasks = task_count(kernel_.cycles, machine_);
    const int64_t threads = tasks > 1 ? machine_.threads : 1;
    const int64_t batches = nest_.points(others);
    // Threads share out the batches if they can. Otherwise they keep to their own rows, which the
    // kernels before and after leave in their own caches, unless the weights far outweigh those.
    // Where both operands are packed, each thread packs all of one, which is then the smaller.
    const int64_t shares = batches >= 4 * threads ? 1 : threads / std::gcd(threads, batches);
    const int64_t depth = nest_.points(nest_.axes_with(Role::Reduce));
    const int64_t row_traffic =
        nest_.points(rows) * (depth + std::min(extents_[column], 4 * depth));
    const bool shares_columns =
        product.broadcast != kNone &&
        (is_packed(product.broadcast) ? extents_[column] >= nest_.points(rows)
                                      : depth * extents_[column] > 2 * row_traffic);
    // Packed rows are packed again for each block of columns, so those blocks are wider.
    sizes_[column] =
        part_size(extents_[column], budget / depth_bytes * (is_packed(product.broadcast) ? 4 : 1),
                  units_[column], shares_columns ? shares : 1);

    int64_t height = kMostRowsInATile;
    if (is_packed(product.broadcast)) height = std::min(height, budget / depth_bytes * 2);
    if (is_carried()) height = std::min(height, budget / (4 * sizes_[column]));
    const int64_t strips = batches * tile_count(only(column));
    const bool has_tasks_enough =
        shares_columns ? is_packed(product.panel) && is_carried() : tile_count(only(column)) > 1;
    if (!has_tasks_enough) {
      const int64_t even = divide_up(nest_.points(rows), divide_up(tasks, strips));
      height = std::min(height, std::max<int64_t>(even, 8 * nest_.schedule.rows));
    }
    const int64_t column_shares = strips >= 4 * threads ? 1 : threads / std::gcd(threads, strips);
    fill(sizes_, extents_, units_, list_of(nest_, rows), height,
         shares_columns ? column_shares : shares);
    const int64_t together = tile_count(rows | only(column)) == 1 && !is_carried() && packs_.empty()
                                 ? divide_up(batches, tasks)
                                 : 1;
    fill(sizes_, extents_, units_, list_of(nest_, others), together);

    // The operand that is cheaper to bring in again is the one that changes from tile to tile.
    const int64_t again_rows = nest_.points(rows) * (tile_count(only(column)) - 1);
    const int64_t again_columns = extents_[column] * (tile_count(rows) - 1);
    if (shares_columns && (!is_packed(product.broadcast) || again_rows <= again_columns)) {
      std::ranges::stable_partition(order, [&](int axis) { return !(rows & only(axis)); });
    }
  }

  Kernel& kernel_;
  Nest& nest_;
  llvm::ArrayRef<PackRequest> packs_;
  const Machine& machine_;
  Dims extents_;
  Dims units_;
  Dims sizes_;
};

// Stages already have their grid. A tile is as large as keeps what they touch in cache.
void tile_stages(Kernel& kernel, const Machine& machine) {
  const auto rank = static_cast<int>(kernel.extents.size());
  Dims units(rank, 1);
  int64_t point_bytes = 1;
  int64_t least = 1;
  int64_t most = product(kernel.extents);
  bool can_cut_strips = true;
  for (Nest& nest : kernel.stages) {
    AxisSet cut = 0;
    int innermost = 0;
    for (int axis = 0; axis < nest.rank(); ++axis) {
      const int grid_axis = nest.axes[axis].tile;
      if (grid_axis == kNone) continue;
      cut |= only(axis);
      const int64_t unit = std::lcm(units[grid_axis], unit_of(nest, axis));
      const bool is_firm = nest.axes[axis].loop == Loop::Vector || !nest.has_reduction();
      if (is_firm || unit * machine.threads <= kernel.extents[grid_axis]) units[grid_axis] = unit;
      can_cut_strips &= !is_firm || unit_of(nest, axis) == 1;
      if (grid_axis == rank - 1) innermost = axis;
    }
    for (const Store& store : nest.stores) {
      const Access& access = nest.accesses[store.access];
      point_bytes += nest.points(access.axes() & ~cut) * size_of(access.dtype);
    }
    const AxisSet rows = nest.axes_with(Loop::Row);
    if (nest.axes[innermost].loop == Loop::Row) {
      least = std::max(least, 4 * nest.schedule.rows / nest.points(rows & ~cut));
    }
    if (rows & cut) most = std::min(most, kMostRowsInATile / nest.points(rows & ~cut));
  }
  const int64_t tasks = task_count(kernel.cycles, machine);
  // A few strips of rows cannot be shared out evenly, and each would read the weights again.
  if (const int64_t share = divide_up(kernel.extents[0], machine.threads);
      rank == 1 && tasks > 1 && share <= std::min(least, most) && can_cut_strips) {
    kernel.tile = {share};
    return;
  }
  const int64_t points = std::min({std::max(least, machine.target.l2_bytes / 8 / point_bytes), most,
                                   divide_up(product(kernel.extents), tasks)});
  AxisList axes(rank);
  std::iota(axes.begin(), axes.end(), 0);
  kernel.tile = kernel.extents;
  fill(kernel.tile, kernel.extents, units, axes, points, tasks > 1 ? machine.threads : 1);
}

}  // namespace

void choose_tiles(Kernel& kernel, llvm::ArrayRef<PackRequest> packs, const Machine& machine) {
  if (kernel.stages.size() == 1) {
    NestTiler(kernel, packs, machine).run();
  } else if (kernel.tile.empty()) {
    tile_stages(kernel, machine);
  }
}

void plan_lookahead(Kernel& kernel, const Program& program) {
  constexpr int64_t kMostStrips = 96;  // beyond this the wait is small beside the work
  Nest& nest = kernel.stages[0];
  const int column = nest.vector_axis();
  constexpr int64_t kLeastDepth = 64;  // a shorter sum has small weights, and no time to spare
  if (kernel.stages.size() > 1 || !nest.maps_lanes() ||
      nest.points(nest.axes_with(Role::Reduce)) < kLeastDepth)
    return;
  const Product product = find_product(nest, column);
  if (product.rows == 0 || product.broadcast == kNone || product.is_gathered) return;
  const Access& panel = nest.accesses[product.panel];
  const Array::Kind kind = program.arrays[panel.array].kind;
  if (kind != Array::Kind::Frozen && kind != Array::Kind::Argument) return;

  nest.schedule.looks_ahead = true;  // even with nothing to fetch, so that the code is the same

  // The grid's leading axes must be the outermost of the weights, and pick one block of them.
  const int64_t elements = nest.points(panel.axes());
  int64_t block = elements;
  for (int grid_axis = 0; grid_axis + kernel.sequential_axes < std::ssize(kernel.tile);
       ++grid_axis) {
    const auto axis = std::ranges::find(nest.axes, grid_axis, &Axis::tile) - nest.axes.begin();
    if (panel.strides[axis] * kernel.extents[grid_axis] != block) break;
    block = panel.strides[axis] * kernel.tile[grid_axis];
  }
  const int64_t strips = divide_up(nest.points(product.rows), nest.schedule.rows);
  if (block == elements || strips > kMostStrips) return;
  int64_t tiles = 1;
  for (size_t axis = 0; axis < kernel.tile.size(); ++axis)
    tiles *= divide_up(kernel.extents[axis], kernel.tile[axis]);
  const int64_t size = size_of(panel.dtype);
  kernel.lookahead = {panel.array, (panel.offset + block) * size,
                      round_up(elements, block) * size / tiles,
                      divide_up(nest.schedule.columns() * size, strips)};
}

}  // namespace quickmatch::cpu
