#include "cpu/fusion/stage_nests.h"

#include <llvm/ADT/SmallVector.h>

#include <algorithm>
#include <bit>

#include "cpu/fusion/use_history.h"
#include "support/rounding.h"

namespace quickmatch::cpu {
namespace {

// An array that one stage writes and the joining nest reads.
struct Edge {
  size_t stage;
  int32_t store;  // accesses
  int32_t load;
};

AxisSet axes_tiled_by_first(const Nest& nest, int grid_rank) {
  AxisSet set = 0;
  for (int axis = 0; axis < nest.rank(); ++axis) {
    if (nest.axes[axis].tile != kNone && nest.axes[axis].tile < grid_rank) set |= only(axis);
  }
  return set;
}

// What an access covers in the first tile, when tiles are single points of the grid.
Window slab(const Nest& nest, const Access& access, int grid_rank) {
  Window window = nest.window(access);
  const AxisSet tiled = axes_tiled_by_first(nest, grid_rank);
  for (int axis = 0; axis < nest.rank(); ++axis) {
    if (tiled & only(axis)) window.shape[axis] = 1;
  }
  return window;
}

int64_t slab_bytes(const Nest& nest, const Access& access, int grid_rank) {
  return nest.points(access.axes() & ~axes_tiled_by_first(nest, grid_rank)) * size_of(access.dtype);
}

void keep_grid_axes(Nest& nest, int grid_rank) {
  for (Axis& axis : nest.axes) {
    if (axis.tile >= grid_rank) axis.tile = kNone;
  }
}

bool is_matmul(const Nest& nest) { return match_matmul(nest, unit_axis(nest.output())).rows != 0; }

bool can_be_staged(const Nest& nest) { return !nest.is_unfusable && !nest.overwrites; }

// The grid is a run of the outermost axes of every array that passes between stages. An attempt to
// join narrows it to the part that the new nest shares. Axes may be split on the way, harmlessly.
class Joiner {
 public:
  Joiner(Kernel& kernel, Nest& nest, const Machine& machine)
      : kernel_(kernel), nest_(nest), machine_(machine), tuning_(machine.tuning().stages) {}

  bool join() {
    if (kernel_.stages.size() >= tuning_.max_stages || !kernel_.tile.empty() ||
        !can_be_staged(kernel_.stages[0]) || !find_edges()) {
      return false;
    }
    const bool is_first = kernel_.stages.size() == 1;
    if (is_first) start_grid();
    rank_ = static_cast<int>(kernel_.extents.size());
    for (const Edge& edge : edges_) match(edge);
    while (rank_ > 0 && !is_sound_and_contiguous()) --rank_;

    const bool joins = rank_ > 0 && is_profitable();
    if (joins || is_first) {
      kernel_.extents.resize(joins ? rank_ : 0);
      for (Nest& stage : kernel_.stages) keep_grid_axes(stage, joins ? rank_ : 0);
    }
    keep_grid_axes(nest_, joins ? rank_ : 0);
    if (joins) kernel_.stages.push_back(std::move(nest_));
    return joins;
  }

 private:
  bool find_edges() {
    for (const Expr& expr : nest_.exprs) {
      if (!expr.is_load()) continue;
      const Access& load = nest_.accesses[expr.value];
      for (size_t stage = 0; stage < kernel_.stages.size(); ++stage) {
        for (const Store& store : kernel_.stages[stage].stores) {
          const Access& written = kernel_.stages[stage].accesses[store.access];
          if (written.array != load.array) continue;
          if (expr.args[0] != kNone || written.dtype != load.dtype) return false;
          edges_.push_back({stage, store.access, static_cast<int32_t>(expr.value)});
        }
      }
    }
    return !edges_.empty();
  }

  void start_grid() {
    Nest& first = kernel_.stages[0];
    llvm::SmallVector<int, 6> order;
    for (int axis = 0; axis < first.rank(); ++axis) {
      if (first.axes[axis].role == Role::Map) order.push_back(axis);
    }
    const Dims& strides = first.accesses[edges_[0].store].strides;
    std::ranges::sort(order, std::greater(), [&](int axis) { return strides[axis]; });
    for (const int axis : order) {
      first.axes[axis].tile = static_cast<int8_t>(kernel_.extents.size());
      kernel_.extents.push_back(first.axes[axis].extent);
    }
  }

  void split_grid(int grid_axis, int64_t factor) {
    const auto renumber = [&](Nest& nest) {
      for (Axis& axis : nest.axes) axis.tile += axis.tile > grid_axis ? 1 : 0;
    };
    renumber(nest_);
    for (Nest& stage : kernel_.stages) {
      renumber(stage);
      const int axis = stage.axis_tiled_by(grid_axis);
      stage.split(axis, factor);
      stage.axes[axis + 1].tile = static_cast<int8_t>(grid_axis + 1);
    }
    kernel_.extents[grid_axis] /= factor;
    kernel_.extents.insert(kernel_.extents.begin() + grid_axis + 1, factor);
    ++rank_;
  }

  // Finds, for each axis of the grid, the joining nest's axis that walks the array in step with it.
  void match(const Edge& edge) {
    const Nest& stage = kernel_.stages[edge.stage];
    for (int grid_axis = 0; grid_axis < rank_; ++grid_axis) {
      if (nest_.axis_tiled_by(grid_axis) != kNone) continue;
      const int64_t extent = kernel_.extents[grid_axis];
      const int64_t reach =
          stage.accesses[edge.store].strides[stage.axis_tiled_by(grid_axis)] * extent;
      int found = kNone;
      for (int axis = 0; axis < nest_.rank(); ++axis) {
        const Axis& own = nest_.axes[axis];
        if (own.role == Role::Map && own.tile == kNone &&
            nest_.accesses[edge.load].strides[axis] * own.extent == reach &&
            std::max(own.extent, extent) % std::min(own.extent, extent) == 0) {
          found = axis;
        }
      }
      if (found == kNone) {
        rank_ = grid_axis;
        return;
      }
      const int64_t own_extent = nest_.axes[found].extent;
      if (own_extent > extent) nest_.split(found, own_extent / extent);
      if (own_extent < extent) split_grid(grid_axis, extent / own_extent);
      nest_.axes[found].tile = static_cast<int8_t>(grid_axis);
    }
  }

  // Whether each point of the grid owns a run of the array that holds all it writes and reads.
  bool is_local(const Edge& edge) const {
    const Nest& stage = kernel_.stages[edge.stage];
    const Access& store = stage.accesses[edge.store];
    const Access& load = nest_.accesses[edge.load];
    const Window written = slab(stage, store, rank_);
    const Window read = slab(nest_, load, rank_);
    int64_t reach =
        std::max(written.highest(), read.highest()) - std::min(written.lowest(), read.lowest());
    for (int grid_axis = rank_; grid_axis-- > 0;) {
      const int64_t stride = store.strides[stage.axis_tiled_by(grid_axis)];
      if (stride <= reach || stride != load.strides[nest_.axis_tiled_by(grid_axis)]) return false;
      reach += stride * (kernel_.extents[grid_axis] - 1);
    }
    return true;
  }

  bool splits(const Nest& nest, const StreamedMatmul& matmul) const {
    const Access& stream = nest.accesses[matmul.operand];
    const AxisSet batch = stream.axes() & axes_tiled_by_first(nest, rank_);
    return machine_.splits_streams(nest.points(batch), nest.points(matmul.rows),
                                   slab_bytes(nest, stream, rank_));
  }

  // Whether tiles would be narrow columns of some array or of a matmul, or would split the rows
  // that share a stream.
  bool has_narrow_tiles(const Nest& nest) const {
    const AxisSet tiled = axes_tiled_by_first(nest, rank_);
    const auto is_tiled = [&](int axis) { return axis != kNone && (tiled & only(axis)); };
    const int column = unit_axis(nest.output());
    if (is_tiled(column) && match_matmul(nest, column).rows != 0) return true;
    const std::optional<StreamedMatmul> streamed =
        match_streamed_matmul(nest, machine_.tuning().streaming.max_rows);
    if (streamed && (streamed->rows & tiled) && !splits(nest, *streamed)) return true;
    return std::ranges::any_of(nest.accesses, [&](const Access& access) {
      int64_t narrowest = tuning_.min_tile_width;  // step along the grid
      int64_t longest = 0;                         // step within a tile
      for (int axis = 0; axis < nest.rank(); ++axis) {
        const int64_t step = std::abs(access.strides[axis]);
        if (!is_tiled(axis)) longest = std::max(longest, step);
        if (is_tiled(axis) && step != 0) narrowest = std::min(narrowest, step);
      }
      return access.array != kNone && narrowest < tuning_.min_tile_width && longest >= narrowest;
    });
  }

  bool is_sound_and_contiguous() const {
    return std::ranges::all_of(edges_, [&](const Edge& edge) { return is_local(edge); }) &&
           !has_narrow_tiles(nest_) && std::ranges::none_of(kernel_.stages, [&](const Nest& nest) {
             return has_narrow_tiles(nest);
           });
  }

  // A matmul that is a stage reads its whole panel operand for each tile.
  bool suits_matmul(const Nest& nest, int64_t& weight_bytes) const {
    const Matmul matmul = match_matmul(nest, unit_axis(nest.output()));
    if (matmul.is_gathered) return false;  // it needs tiles that follow its table
    if (matmul.broadcast == kNone || matmul.panel == kNone) return true;
    const Access& panel = nest.accesses[matmul.panel];
    int batch_rank = 0;  // the grid's axes before the first that counts rows
    while (batch_rank < rank_ && !(matmul.rows & only(nest.axis_tiled_by(batch_rank))))
      ++batch_rank;
    const AxisSet own_to_batch = panel.axes() & axes_tiled_by_first(nest, batch_rank);
    if (own_to_batch != 0 && own_to_batch == (panel.axes() & axes_tiled_by_first(nest, rank_)))
      return true;
    // Quantized weights are read from an unpacked copy.
    const std::optional<DotSum> dot = match_dot_sum(nest);
    const int64_t growth =
        dot ? divide_up(size_of(nest.exprs[dot->b].dtype), size_of(panel.dtype)) : 1;
    const int64_t bytes = growth * slab_bytes(nest, panel, batch_rank);
    weight_bytes += bytes;
    if (dot && machine_.target.has_matrix_unit_for(nest.exprs[dot->b].dtype)) {
      // It can take a convolution's rows from several lines only in a kernel of its own.
      return std::has_single_bit(nest.axes_with(Role::Reduce)) &&
             weight_bytes <= share_of(machine_.target.l2_bytes, tuning_.unit_weights_l2) &&
             nest.points(matmul.rows) >= tuning_.min_unit_rows_per_thread * machine_.threads;
    }
    return bytes <= machine_.target.l2_bytes &&
           nest.points(matmul.rows) >= tuning_.min_rows_per_thread * machine_.threads;
  }

  // Whether the joining nest is a matmul that reads from the kernel far more than it writes, as
  // the second matmul of attention reads the scores.
  bool holds_scores() const {
    return is_matmul(nest_) && slab_bytes(nest_, nest_.accesses[edges_[0].load], rank_) >=
                                   2 * slab_bytes(nest_, nest_.output(), rank_);
  }

  // Whether a grid of this many points keeps busy all the threads that the work is worth.
  bool shares_evenly(int64_t points, int64_t work, bool has_matmul) const {
    const Tuning::Threads& tuning = machine_.tuning().threads;
    const int threads = tuning.for_work(static_cast<double>(work), machine_.threads);
    if (points >= tuning.tasks_to_balance * threads) return true;
    // One point then takes less time than the barriers that it saves.
    if (points <= threads && points >= tuning_.min_rows_to_share &&
        work / points <= tuning_.max_lone_points) {
      return true;
    }
    if (has_matmul) return points % threads == 0 && holds_scores();
    return points >= tuning_.min_rows_to_share &&
           points >= share_of(round_up(points, threads), tuning_.min_balance);
  }

  bool is_profitable() const {
    const int64_t points = product(DimsRef(kernel_.extents).take_front(rank_));
    int64_t work = nest_.points();
    int64_t tile_bytes = 0;
    int64_t weight_bytes = 0;
    for (const Nest& stage : kernel_.stages) {
      if (!suits_matmul(stage, weight_bytes)) return false;
      work += stage.points();
      for (const Store& store : stage.stores) {
        tile_bytes += slab_bytes(stage, stage.accesses[store.access], rank_);
      }
    }
    const bool shares_well = shares_evenly(points, work, weight_bytes > 0 || is_matmul(nest_));
    // Do not fuse a tiny producer: it would force its tiling on a large consumer.
    if (nest_.points() > tuning_.small_points && work - nest_.points() < tuning_.tiny_points)
      return false;
    // Coarser tiles must not push the earlier stages out of the cache.
    const bool coarsens = rank_ < std::ssize(kernel_.extents);
    return suits_matmul(nest_, weight_bytes) && (shares_well || work < tuning_.small_points) &&
           tile_bytes <=
               (coarsens && !holds_scores() ? 1 : tuning_.max_tile_l2) * machine_.target.l2_bytes;
  }

  Kernel& kernel_;
  Nest& nest_;
  const Machine& machine_;
  const Tuning::Stages& tuning_;
  llvm::SmallVector<Edge, 4> edges_;
  int rank_ = 0;  // how many of the grid's axes are still shared
};

void mark_scratch(Program& program) {
  constexpr int kShared = -2;
  std::vector<int> home(program.arrays.size(), kNone);
  for (int position = 0; position < static_cast<int>(program.steps.size()); ++position) {
    const auto* kernel = std::get_if<Kernel>(&program.steps[position]);
    const bool is_staged = kernel != nullptr && kernel->stages.size() > 1;
    for_each_use(program.steps[position], [&](ArrayId array, bool /*is_write*/) {
      home[array] =
          is_staged && (home[array] == kNone || home[array] == position) ? position : kShared;
    });
  }
  for (size_t id = 0; id < home.size(); ++id) {
    Array& array = program.arrays[id];
    if (home[id] >= 0 && array.kind == Array::Kind::Temporary && !array.is_output) {
      array.kind = Array::Kind::Scratch;
    }
  }
}

}  // namespace

void stage_nests(Program& program, const Machine& machine) {
  UseHistory history(program);
  for (int position = 0; position < static_cast<int>(program.steps.size()); ++position) {
    auto* own = std::get_if<Kernel>(&program.steps[position]);
    const int home = own && own->stages.size() == 1 && can_be_staged(own->stages[0])
                         ? history.earliest(own->stages[0])
                         : kNone;
    auto* host = home == kNone ? nullptr : std::get_if<Kernel>(&program.steps[home]);
    if (host != nullptr && !program.is_prepack_step(program.steps[home]) &&
        Joiner(*host, own->stages[0], machine).join()) {
      own->stages.clear();
      history.record(host->stages.back(), home);
    } else {
      history.record(program.steps[position], position);
    }
  }
  program.drop_empty_kernels();
  mark_scratch(program);
}

}  // namespace quickmatch::cpu
