#include "cpu/schedule/vectorize.h"

#include <algorithm>
#include <bit>
#include <cstdlib>
#include <limits>
#include <numeric>
#include <tuple>

#include "support/rounding.h"

namespace quickmatch::cpu {
namespace {

// Costs are in instructions, of which a core does about this many in a cycle.
constexpr double kInstructionsPerCycle = 2.5;
constexpr double kLoopEntry = 6;
constexpr double kHorizontalFold = 12;
constexpr double kPartialStore = 16;
constexpr double kTransposedLoad = 4;
constexpr double kColdCopy = 12;   // of weights that wait for memory while nothing is computed
constexpr double kLaneByLane = 2;  // for each lane

class CostModel {
 public:
  CostModel(const Nest& nest, const Program& program, int lanes)
      : nest_(nest),
        program_(program),
        lanes_(lanes),
        varies_(nest.variation()),
        inside_(nest.inside_reduction()) {
    // What only makes an address takes no vector register, and is mostly hoisted.
    llvm::SmallVector<bool, 64> is_data(nest.exprs.size(), false);
    for (const Store& store : nest.stores) is_data[store.value] = true;
    for (size_t id = nest.exprs.size(); id-- > 0;) {
      const Expr& expr = nest.exprs[id];
      if (!is_data[id] || expr.is_load()) continue;
      for (const ExprId arg : expr.args) {
        if (arg != kNone) is_data[arg] = true;
      }
      if (expr.kind == Expr::Kind::Reduce) ++reductions;
      if (expr.kind != Expr::Kind::Apply || varies_[id] == 0) continue;
      (inside_[id] ? inner_arithmetic : outer_arithmetic) += info(expr.op).cost;
    }
  }

  // With `axis` along the lanes, or with no vectors if it is kNone.
  double cost(int axis) const {
    const bool folds = axis != kNone && nest_.axes[axis].role == Role::Reduce;
    const int outer_axis = folds ? kNone : axis;
    double inner = inner_arithmetic + reductions;
    double outer = outer_arithmetic;
    for (size_t id = 0; id < nest_.exprs.size(); ++id) {
      const Expr& expr = nest_.exprs[id];
      if (expr.is_load())
        (inside_[id] ? inner : outer) += load(expr, inside_[id] ? axis : outer_axis);
    }
    for (const Store& each : nest_.stores) outer += store(each, outer_axis);

    const auto all = static_cast<double>(nest_.points());
    const auto results = static_cast<double>(nest_.points(~nest_.axes_with(Role::Reduce)));
    if (axis == kNone) return all * inner + results * (outer + 1);
    const int64_t extent = nest_.axes[axis].extent;
    const double entries = 1 / static_cast<double>(extent);
    const double share = static_cast<double>(divide_up(extent, lanes_)) * entries;
    if (folds) {
      return all * (inner * share + kLoopEntry * entries) + results * (outer + kHorizontalFold);
    }
    // A register tile loads each operand of a product once for several multiply-adds.
    // Across the result's lines it would also have to pack and walk its operands against the grain.
    if (find_product(nest_, axis).rows != 0) {
      inner -= extent > lanes_ ? 2 : 1.5;
      if (nest_.output().strides[axis] != 1) inner += 1;
    }
    return (all * inner + results * outer) * share + results * kLoopEntry * entries;
  }

  double inner_arithmetic = 0;
  double outer_arithmetic = 0;
  int reductions = 0;

 private:
  bool shifts_along(ExprId shift, int axis) const {
    return shift != kNone && (varies_[shift] & only(axis));
  }

  // Lanes that each touch a cache line of their own cost far more than their instructions.
  double lane_by_lane(const Access& access, int axis) const {
    constexpr int64_t kCacheLine = 64;
    const bool is_sparse = std::abs(access.strides[axis]) * size_of(access.dtype) >= kCacheLine;
    return kLaneByLane * lanes_ * (is_sparse ? 3 : 1);
  }

  double load(const Expr& expr, int axis) const {
    if (axis == kNone) return 1;
    const Access& access = nest_.accesses[expr.value];
    if (shifts_along(expr.args[0], axis)) return 1.5 * kLaneByLane * lanes_;
    if (access.strides[axis] == 0 || access.strides[axis] == 1) return 1;
    if (expr.args[0] != kNone || expr.kind == Expr::Kind::Reload) return lane_by_lane(access, axis);
    const int unit = unit_axis(access);
    const bool turns = unit != kNone && 2 * nest_.axes[unit].extent >= lanes_;
    const double copy = turns ? kTransposedLoad : kLaneByLane * lanes_;
    if (const int64_t reuse = reuse_of(nest_, access); reuse >= kReuseToPack) {
      if (!program_.arrays[access.array].is_constant())
        return 1 + copy / static_cast<double>(reuse);
      return program_.may_freeze ? 1 : 1 + kColdCopy / static_cast<double>(reuse);
    }
    return reductions == 0 && turns && nest_.axes_with(Role::Serial) == 0
               ? copy
               : lane_by_lane(access, axis);
  }

  double store(const Store& store, int axis) const {
    if (axis == kNone) return 1;
    if (shifts_along(store.shift, axis)) return std::numeric_limits<double>::infinity();
    const Access& access = nest_.accesses[store.access];
    if (access.strides[axis] != 1) return 1.5 * lane_by_lane(access, axis);
    const int64_t extent = nest_.axes[axis].extent;
    if (extent % lanes_ == 0) return 1;
    return 1 + kPartialStore / static_cast<double>(divide_up(extent, lanes_));
  }

  const Nest& nest_;
  const Program& program_;
  int lanes_;
  std::vector<AxisSet> varies_;
  std::vector<bool> inside_;
};

int lanes_for(const Nest& nest, const Target& target) {
  const bool has_doubles = std::ranges::any_of(nest.exprs, [&](const Expr& expr) {
    return expr.dtype == DType::F64 && expr.is_load() && nest.accesses[expr.value].axes() != 0;
  });
  return target.vector_bytes / (has_doubles || size_of(nest.output().dtype) == 8 ? 8 : 4);
}

void mark_rows(Nest& nest, AxisSet rows, int count) {
  for (int axis = 0; axis < nest.rank(); ++axis) {
    if (rows & only(axis)) nest.axes[axis].loop = Loop::Row;
  }
  nest.schedule.rows = rows == 0 ? 1 : count;
}

// The shape depends on the columns alone, so that packed weights serve every number of rows.
void tile_mapped_vectors(Nest& nest, int column, int accumulators) {
  constexpr int kMostRows = 8;  // each takes an address register
  const int64_t needed = divide_up(nest.axes[column].extent, nest.schedule.lanes);
  const Product product = find_product(nest, column);
  int vectors = product.rows == 0 || accumulators >= 24 ? 4 : 2;
  if (vectors == 2 && accumulators >= 12 && needed % 2 == 1 && needed % 3 == 0 && needed < 12) {
    vectors = 3;
  }
  vectors = static_cast<int>(std::min<int64_t>({vectors, needed, accumulators}));
  nest.schedule.vectors = vectors;
  mark_rows(nest, product.rows, std::clamp(accumulators / vectors, 1, kMostRows));
}

// Several results are folded at once if they share a load; the larger that is, the better.
void tile_folded_vectors(Nest& nest, int folded, int accumulators) {
  constexpr int64_t kRowsToCut = 64;  // a shorter axis of the grid is needed to keep threads busy
  int best = kNone;
  int64_t most_shared = 0;
  for (int32_t index = 0; index < std::ssize(nest.accesses); ++index) {
    if (nest.accesses[index].array == kNone || nest.accesses[index].strides[folded] == 0) continue;
    const AxisSet moves = nest.axes_of(index);
    for (int axis = 0; axis < nest.rank(); ++axis) {
      if (nest.axes[axis].role == Role::Map && !(moves & only(axis)) &&
          (nest.axes[axis].tile == kNone || nest.axes[axis].extent >= kRowsToCut) &&
          nest.points(moves) > most_shared) {
        best = axis;
        most_shared = nest.points(moves);
      }
    }
  }
  if (best != kNone) {
    mark_rows(nest, only(best),
              static_cast<int>(std::min<int64_t>({4, nest.axes[best].extent, accumulators})));
    constexpr int64_t kLongFold = 256;
    nest.schedule.rows_apart = nest.axes[folded].extent >= kLongFold;
  }
  const int vectors = std::clamp(accumulators / nest.schedule.rows, 1, 4);
  nest.schedule.vectors = static_cast<int>(std::bit_floor(static_cast<unsigned>(vectors)));
}

}  // namespace

int64_t reuse_of(const Nest& nest, const Access& access) { return nest.points(~access.axes()); }

double vectorize(Nest& nest, const Program& program, const Target& target) {
  const int lanes = lanes_for(nest, target);
  const CostModel model(nest, program, lanes);
  int best = kNone;
  double least = model.cost(kNone);
  for (int axis = nest.rank(); axis-- > 0;) {
    if (nest.axes[axis].role == Role::Serial) continue;
    if (const double cost = model.cost(axis); cost < least) {
      best = axis;
      least = cost;
    }
  }
  if (best != kNone) {
    constexpr double kLightBody = 4;
    constexpr double kChainCost = 16;
    constexpr double kLongBody = 64;
    nest.axes[best].loop = Loop::Vector;
    nest.schedule.lanes = lanes;
    const int registers =
        target.vector_registers * 3 / (model.inner_arithmetic <= kLightBody ? 4 : 8);
    const int accumulators = std::max(1, registers / std::max(1, model.reductions));
    if (model.reductions == 0) {
      // A long chain of dependent operations needs several vectors in flight.
      const bool is_chain = model.outer_arithmetic >= kChainCost &&
                            model.outer_arithmetic <= kLongBody &&
                            nest.axes[best].extent >= 4 * lanes;
      nest.schedule.vectors = is_chain ? 4 : 2;
      transpose_loads(nest);
      if (nest.schedule.rows > 1) nest.schedule.vectors = 2;
    } else if (nest.axes[best].role == Role::Reduce) {
      tile_folded_vectors(nest, best, accumulators);
    } else {
      tile_mapped_vectors(nest, best, accumulators);
    }
  }
  return least / kInstructionsPerCycle;
}

void transpose_loads(Nest& nest) {
  const int column = nest.vector_axis();
  if (nest.axes_with(Role::Serial) != 0 || !std::has_single_bit<unsigned>(nest.schedule.lanes))
    return;
  for (const Expr& expr : nest.exprs) {
    if (expr.kind != Expr::Kind::Load) continue;
    Access& access = nest.accesses[expr.value];
    const auto is_shifted = [&](const Expr& other) {
      return other.is_load() && other.value == expr.value && other.args[0] != kNone;
    };
    if (access.strides[column] == 0 || access.strides[column] == 1 ||
        reuse_of(nest, access) >= kReuseToPack || std::ranges::any_of(nest.exprs, is_shifted)) {
      continue;
    }
    // Short axes are flattened with those that continue them, as long as they are never cut.
    constexpr int64_t kLongestRun = 5000;  // the flattened loop's table is on the stack
    AxisSet rows = 0;
    for (int64_t run = 1; run < 4 * nest.schedule.lanes;) {
      const auto axis =
          static_cast<int>(std::ranges::find(access.strides, run) - access.strides.begin());
      if (axis == nest.rank() || axis == column) break;
      if (rows != 0 && run * nest.axes[axis].extent > kLongestRun) break;
      rows |= only(axis);
      run *= nest.axes[axis].extent;
      if (nest.axes[axis].tile != kNone) break;
    }
    if (2 * nest.points(rows) < nest.schedule.lanes || rows == 0) continue;
    if (nest.axes_with(Loop::Row) == 0) mark_rows(nest, rows, nest.schedule.lanes);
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
  // Whichever side has more arrays is walked along its own lines.
  const auto turned = std::ranges::count_if(nest.accesses, &Access::is_transposed);
  nest.schedule.rows_inside = turned > 0 && 2 * turned >= std::ssize(nest.accesses);
}

void order_loops(Nest& nest) {
  // Mapped axes follow the result, and reduced ones the largest operand.
  const Access* mapped_leader = &nest.output();
  const Access* row_leader = &nest.output();
  const Access* reduced_leader = &nest.output();
  const AxisSet reduced = nest.axes_with(Role::Reduce);
  const int column = nest.vector_axis();
  const auto weight = [&](const Access& access) {
    const bool is_broadcast = column != kNone && access.strides[column] == 0;
    return std::tuple(access.array != kNone && (access.axes() & reduced) != 0,
                      is_broadcast && nest.axes[column].role == Role::Map && nest.schedule.rows > 1,
                      nest.points(access.axes()));
  };
  for (const Access& access : nest.accesses) {
    if (access.is_transposed) row_leader = &access;
    if (weight(access) > weight(*reduced_leader)) reduced_leader = &access;
  }
  const bool keeps_order = nest.axes_with(Role::Serial) != 0;
  llvm::SmallVector<int, 8> order(nest.rank());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, {}, [&](int index) {
    const Axis& axis = nest.axes[index];
    const bool is_reduced = axis.role == Role::Reduce;
    const Access* leader = axis.loop == Loop::Row ? row_leader : mapped_leader;
    if (is_reduced) leader = reduced_leader;
    return std::tuple(is_reduced, axis.loop, keeps_order ? 0 : -std::abs(leader->strides[index]),
                      index);
  });
  // A scalar loop of a few turns, as in an interleaving, is mostly overhead.
  constexpr int64_t kFewTurns = 4;
  if (column == kNone && reduced == 0 && !keeps_order && order.size() >= 2) {
    int& last = order.back();
    int& next = order[order.size() - 2];
    if (nest.axes[last].extent <= kFewTurns && nest.axes[next].extent > kFewTurns)
      std::swap(last, next);
  }
  nest.reorder(order);
}

}  // namespace quickmatch::cpu
