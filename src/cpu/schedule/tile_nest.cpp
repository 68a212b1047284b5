#include "cpu/schedule/tile_nest.h"

#include <llvm/ADT/STLExtras.h>

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <numeric>

#include "cpu/schedule/tile_sizes.h"
#include "support/rounding.h"

namespace quickmatch::cpu {
namespace {

class NestTiler {
 public:
  NestTiler(Kernel& kernel, Span<PackRequest> packs, const Machine& machine)
      : kernel_(kernel),
        nest_(kernel.stages[0]),
        packs_(packs),
        machine_(machine),
        tuning_(machine.tuning()),
        tasks_(task_count(kernel.cycles, machine)),
        threads_(tuning_.threads.for_work(kernel.cycles, machine.threads)) {
    for (int axis = 0; axis < nest_.rank(); ++axis) {
      extents_.push_back(nest_.axes[axis].extent);
      units_.push_back(tile_unit(nest_, axis, tuning_));
    }
    sizes_ = extents_;
  }

  void run() {
    const int column = nest_.vector_axis();
    const bool maps_lanes = nest_.maps_lanes();
    Matmul matmul = maps_lanes ? match_matmul(nest_, column) : Matmul{};
    // So few rows reuse nothing, and their speed depends on the order in which memory is read.
    if (matmul.rows != 0 &&
        nest_.points(matmul.rows) < tuning_.matmul.min_strips * nest_.schedule.rows &&
        !is_packed(matmul.panel) && walks_down_columns(matmul.panel)) {
      matmul.rows = 0;
    }
    AxisList order = list_of(nest_, nest_.axes_with(Role::Map));
    AxisList reduced = list_of(nest_, nest_.axes_with(Role::Reduce));
    // Weights that are unpacked in registers are read once, as they lie.
    const bool streams_weights = nest_.axes_with(Loop::Unrolled) != 0 && !is_packed(matmul.panel);
    if ((column == kNone || maps_lanes) && !streams_weights) tile_reduction(reduced, matmul);
    if (matmul.rows != 0) {
      tile_matmul(order, column, matmul);
    } else {
      tile_evenly(order);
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

  bool is_sum_split() const { return tile_count(nest_.axes_with(Role::Reduce)) > 1; }

  // Into how many parts each of `tiles` must be split for the threads to get equal shares.
  int64_t parts_to_balance(int64_t tiles) const {
    if (tiles >= tuning_.threads.tasks_to_balance * threads_) return 1;
    return threads_ / std::gcd(threads_, tiles);
  }

  void fit(const AxisList& axes, int64_t points, int64_t multiple = 1) {
    fit_tile(sizes_, extents_, units_, axes, points, multiple);
  }

  void add_to_grid(int axis) {
    if (sizes_[axis] == extents_[axis]) return;
    nest_.axes[axis].tile = static_cast<int8_t>(kernel_.extents.size());
    kernel_.extents.push_back(extents_[axis]);
    kernel_.tile.push_back(sizes_[axis]);
  }

  // How far an access goes in one step along an axis. An indirect one may go anywhere.
  int64_t step_bytes(int32_t index, int axis) const {
    const Access& access = nest_.accesses[index];
    const bool jumps = access.strides[axis] == 0 && (nest_.axes_of(index) & only(axis));
    return jumps ? INT64_MAX : access.bytes(std::abs(access.strides[axis]));
  }

  // Whether each step of the sum goes to a far line of an array that is too large for the cache.
  bool walks_down_columns(int32_t access) const {
    return step_bytes(access, nest_.rank() - 1) >= tuning_.sums.far_stride_bytes &&
           nest_.points(nest_.axes_of(access)) * size_of(nest_.accesses[access].dtype) >
               machine_.target.l2_bytes;
  }

  void tile_reduction(AxisList& reduced, const Matmul& matmul) {
    const Tuning::Sums& sums = tuning_.sums;
    const bool only_adds = std::ranges::all_of(nest_.exprs, [](const Expr& expr) {
      return expr.kind != Expr::Kind::Reduce || expr.op == Op::Add;
    });
    // The terms in a word count as one.
    const int64_t terms =
        nest_.points(nest_.axes_with(Role::Reduce) & ~nest_.axes_with(Loop::Word));
    int64_t max_terms = sums.max_terms;
    if (matmul.rows != 0) {
      if (!is_packed(matmul.broadcast)) max_terms = sums.max_matmul_terms;
    } else if (terms > sums.two_level_terms) {
      max_terms = static_cast<int64_t>(std::sqrt(terms));
    } else if (matmul.panel != kNone && walks_down_columns(matmul.panel)) {
      max_terms = sums.max_streams;
    }
    if (!only_adds || terms <= max_terms) return;
    if (matmul.panel != kNone) {
      std::ranges::stable_sort(reduced, std::greater(),
                               [&](int axis) { return step_bytes(matmul.panel, axis); });
    }
    const AxisSet whole = nest_.axes_with(Loop::Block) | nest_.axes_with(Loop::Unrolled);
    llvm::erase_if(reduced, [&](int axis) { return nest_.axes[axis].loop != Loop::Plain; });
    fit(reduced, share_of(max_terms, sums.range_fill) / nest_.points(whole));
  }

  void tile_evenly(const AxisList& mapped) {
    int64_t points = divide_up(nest_.points(nest_.axes_with(Role::Map)), tasks_);
    if (is_sum_split()) {
      points = std::min(points, share_of(machine_.target.l1_bytes, tuning_.sums.partial_sums_l1));
    }
    const AxisList rows = list_of(nest_, nest_.axes_with(Loop::Row));
    const int column = nest_.vector_axis();
    // Narrow columns of every row are slow to walk.
    if (nest_.maps_lanes() && rows.empty()) {
      points = std::max(points, divide_up(extents_[column], threads_));
    }
    fit(mapped, points, threads_);
    if (!rows.empty() && !nest_.has_reduction()) {
      // A transpose works in blocks that are long both ways.
      const Tuning::Transpose& transpose = tuning_.transpose;
      sizes_[column] = part_size(extents_[column], transpose.block, units_[column]);
      fit(rows, std::clamp(points / sizes_[column], transpose.min_block, transpose.block));
    }
  }

  // Threads keep to their own rows, which the kernels before and after leave in their own caches,
  // unless the weights far outweigh those. Where both operands are packed, each thread packs all of
  // one operand, which should be the smaller.
  bool threads_split_columns(int column, const Matmul& matmul) const {
    if (matmul.broadcast == kNone) return false;
    const int64_t rows = nest_.points(nest_.axes_with(Loop::Row));
    if (is_packed(matmul.broadcast)) return extents_[column] >= rows;
    const int64_t depth = nest_.points(nest_.axes_with(Role::Reduce));
    const int64_t row_traffic =
        rows * (depth + std::min(extents_[column], tuning_.matmul.max_result_depths * depth));
    return depth * extents_[column] > tuning_.matmul.weight_dominance * row_traffic;
  }

  // When the last thread ends, in multiply-adds for each term of the sum. Tiles are taken down the
  // columns, so a thread's next one mostly has the same panels, which it keeps if they fit.
  double makespan(int column, AxisSet rows, int64_t batches, const Matmul& matmul) const {
    const Tuning::Matmul& tuning = tuning_.matmul;
    const int64_t depth = nest_.points(nest_.axes_with(Role::Reduce));
    const int64_t width = round_up(sizes_[column], units_[column]);
    const int64_t height = round_up(tile_points(rows), nest_.schedule.rows);
    const int64_t down = tile_count(rows);
    const int64_t turns = divide_up(batches * tile_count(only(column)) * down, threads_);
    const bool keeps_panels =
        nest_.accesses[matmul.panel].bytes(depth * width) <= machine_.target.l2_bytes &&
        !(is_packed(matmul.panel) && is_sum_split());
    const double fetches =
        static_cast<double>(keeps_panels ? turns + down - std::gcd(turns, down) : turns * down) /
        static_cast<double>(down);
    // Threads whose tiles are short, at an edge, go on to steal.
    const double even = static_cast<double>(batches * nest_.points(rows | only(column))) /
                        static_cast<double>(threads_ * tile_points(rows | only(column)));
    const double tiles = std::min(static_cast<double>(turns), even + 0.5);
    const int64_t each = height * (width + tuning.fetch_cost) + tuning.task_cost / depth;
    return (tiles + tuning.lag) * static_cast<double>(each) +
           static_cast<double>(tuning.fetch_cost * width) * fetches;
  }

  // Among many threads, thin tiles would each bring in all of one operand for a little arithmetic.
  // So if the caches allow a few tiles for each thread, this finds those with which the last thread
  // ends soonest.
  bool split_both_ways(int column, const Matmul& matmul, int64_t batches, int64_t max_height,
                       int64_t max_width) {
    const AxisSet rows = nest_.axes_with(Loop::Row);
    const AxisList row_axes = list_of(nest_, rows);
    const int64_t max_rounds = tuning_.threads.max_tasks;
    std::optional<Dims> best;
    double least = INFINITY;
    const Dims original = sizes_;
    const int64_t widest =
        std::clamp(max_width, units_[column], round_up(extents_[column], units_[column]));
    for (int64_t width = units_[column]; width <= widest; width += units_[column]) {
      sizes_[column] = std::min(width, extents_[column]);
      const int64_t blocks = batches * tile_count(only(column));
      for (int64_t rounds = 1; rounds <= max_rounds; ++rounds) {
        const int64_t share =
            divide_up(nest_.points(rows), std::max<int64_t>(1, rounds * threads_ / blocks));
        for (const int64_t height : {share, round_up(share, nest_.schedule.rows), 2 * share}) {
          fit(row_axes, std::min(height, max_height));
          if (blocks * tile_count(rows) > max_rounds * threads_) continue;
          if (const double cost = makespan(column, rows, batches, matmul); cost < least) {
            least = cost;
            best = sizes_;
          }
        }
      }
    }
    sizes_ = best.value_or(original);
    return best.has_value();
  }

  void tile_matmul(AxisList& order, int column, const Matmul& matmul) {
    const Tuning::Matmul& tuning = tuning_.matmul;
    const AxisSet rows = nest_.axes_with(Loop::Row);
    const AxisSet batch = nest_.axes_with(Role::Map) & ~rows & ~only(column);
    const auto put_rows_last = [&] {
      std::ranges::stable_partition(order, [&](int axis) { return !(rows & only(axis)); });
    };
    const int64_t lane_bytes = size_of(DType::F32);
    const int64_t depth_bytes =
        tile_points(nest_.axes_with(Role::Reduce) & ~nest_.axes_with(Loop::Word)) *
        std::max(lane_bytes, size_of(nest_.accesses[matmul.panel].dtype));
    const bool streams = nest_.points(rows) <= tuning.few_rows && packs_.empty();
    const int64_t budget =
        share_of(machine_.target.l2_bytes, streams ? tuning.streamed_block_l2 : tuning.block_l2);
    const bool packs_rows = is_packed(matmul.broadcast);
    // Threads share out the batch if they can, and otherwise the rows or the columns.
    const int64_t batches = nest_.points(batch);
    const int64_t parts = parts_to_balance(batches);
    const bool splits_columns = threads_split_columns(column, matmul);
    const int64_t max_width = budget / depth_bytes * (packs_rows ? tuning.packed_rows_width : 1);
    sizes_[column] =
        part_size(extents_[column], max_width, units_[column], splits_columns ? parts : 1);

    int64_t height = kMaxTileRows;
    if (packs_rows) height = std::min(height, budget / depth_bytes * tuning.packed_rows_height);
    if (is_sum_split()) height = std::min(height, budget / (lane_bytes * sizes_[column]));
    // With a few rows in each tile, unpacked weights pass through the cache and need not stay.
    const int64_t widest = packs_.empty() ? max_width * tuning.packed_rows_width : max_width;
    if (threads_ >= tuning_.threads.min_for_two_way_split && parts > 1 &&
        split_both_ways(column, matmul, batches, height, widest)) {
      put_rows_last();
      return fit(list_of(nest_, batch), 1);
    }
    const int64_t blocks = batches * tile_count(only(column));
    const bool has_enough_tasks =
        splits_columns ? is_packed(matmul.panel) && is_sum_split() : tile_count(only(column)) > 1;
    if (!has_enough_tasks) {
      const int64_t even = divide_up(nest_.points(rows), divide_up(tasks_, blocks));
      height = std::min(height, std::max(even, tuning.min_task_strips * nest_.schedule.rows));
    }
    fit(list_of(nest_, rows), height, splits_columns ? parts_to_balance(blocks) : parts);
    const bool is_whole = tile_count(rows | only(column)) == 1 && !is_sum_split() && packs_.empty();
    fit(list_of(nest_, batch), is_whole ? divide_up(batches, tasks_) : 1);

    // The operand that is cheaper to reload is the one that changes from tile to tile.
    const int64_t reloaded_rows = nest_.points(rows) * (tile_count(only(column)) - 1);
    const int64_t reloaded_columns = extents_[column] * (tile_count(rows) - 1);
    if (splits_columns && (!packs_rows || reloaded_rows <= reloaded_columns)) {
      put_rows_last();
    }
  }

  Kernel& kernel_;
  Nest& nest_;
  Span<PackRequest> packs_;
  const Machine& machine_;
  const Tuning& tuning_;
  const int64_t tasks_;
  const int64_t threads_;  // that will run the kernel
  Dims extents_;
  Dims units_;
  Dims sizes_;
};

}  // namespace

void tile_nest(Kernel& kernel, Span<PackRequest> packs, const Machine& machine) {
  NestTiler(kernel, packs, machine).run();
}

}  // namespace quickmatch::cpu
