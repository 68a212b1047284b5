#include "cpu/schedule/cost_model.h"

#include <llvm/ADT/SmallVector.h>

#include <cstdlib>
#include <limits>

#include "support/rounding.h"

namespace quickmatch::cpu {

double memory_cycles(const Nest& nest, const Tuning& tuning) {
  int64_t bytes = 0;
  for (const Access& access : nest.accesses) {
    if (access.array != kNone) bytes += nest.points(access.axes()) * size_of(access.dtype);
  }
  return static_cast<double>(bytes) / tuning.costs.bytes_per_cycle;
}

CostModel::CostModel(const Nest& nest, const Program& program, const Tuning& tuning, int lanes)
    : nest_(nest),
      program_(program),
      tuning_(tuning),
      costs_(tuning.costs),
      lanes_(lanes),
      varies_(nest.variation()),
      inside_(nest.inside_reduction()) {
  // Address arithmetic takes no vector register and is mostly hoisted, so it is not counted.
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

double CostModel::cost(int axis) const {
  const bool is_reduced = axis != kNone && nest_.axes[axis].role == Role::Reduce;
  const int outer_axis = is_reduced ? kNone : axis;
  double inner = inner_arithmetic + reductions;
  double outer = outer_arithmetic;
  for (size_t id = 0; id < nest_.exprs.size(); ++id) {
    const Expr& expr = nest_.exprs[id];
    if (!expr.is_load()) continue;
    (inside_[id] ? inner : outer) += load(expr, inside_[id] ? axis : outer_axis);
  }
  for (const Store& each : nest_.stores) outer += store(each, outer_axis);

  const auto all = static_cast<double>(nest_.points());
  const auto results = static_cast<double>(nest_.points(~nest_.axes_with(Role::Reduce)));
  if (axis == kNone) {
    // The processor overlaps the chains of short reductions by itself.
    const bool waits = all >= results * static_cast<double>(costs_.long_chain);
    return all * std::max(inner, waits ? costs_.chain_step : 0) + results * (outer + 1);
  }
  const int64_t extent = nest_.axes[axis].extent;
  const double entries = 1 / static_cast<double>(extent);
  const double vectors = static_cast<double>(divide_up(extent, lanes_)) * entries;
  if (is_reduced) {
    return all * (inner * vectors + costs_.loop_entry * entries) +
           results * (outer + costs_.horizontal_reduction);
  }
  if (match_matmul(nest_, axis).rows != 0) {
    inner -= extent > lanes_ ? costs_.tile_saving : costs_.thin_tile_saving;
    if (nest_.output().strides[axis] != 1) inner += costs_.strided_result;
  }
  return (all * inner + results * outer) * vectors + results * costs_.loop_entry * entries;
}

bool CostModel::varies_along(ExprId indirect, int axis) const {
  return indirect != kNone && (varies_[indirect] & only(axis));
}

double CostModel::lane_by_lane(const Access& access, int axis) const {
  const bool is_far = std::abs(access.strides[axis]) * size_of(access.dtype) >= kCacheLine;
  return costs_.scalar_lane * lanes_ * (is_far ? costs_.far_lane_factor : 1);
}

double CostModel::load(const Expr& expr, int axis) const {
  if (axis == kNone) return 1;
  const Access& access = nest_.accesses[expr.value];
  if (varies_along(expr.args[0], axis)) return costs_.gather_factor * costs_.scalar_lane * lanes_;
  if (access.strides[axis] == 0 || access.strides[axis] == 1) return 1;
  if (expr.is_indirect() || expr.kind == Expr::Kind::Reload) return lane_by_lane(access, axis);
  const int unit = unit_axis(access);
  const bool transposes =
      unit != kNone && nest_.axes[unit].extent >= share_of(lanes_, tuning_.transpose.min_fill);
  const double copy = transposes ? costs_.transposed_load : costs_.scalar_lane * lanes_;
  if (const int64_t reuse = nest_.reuse(access); reuse >= tuning_.packing.min_reuse) {
    if (!program_.arrays[access.array].is_constant()) return 1 + copy / static_cast<double>(reuse);
    return program_.may_prepack ? 1 : 1 + costs_.cold_pack / static_cast<double>(reuse);
  }
  if (reductions == 0 && !transposes && is_shuffled_stride(access.strides[axis]))
    return costs_.shuffled_load * static_cast<double>(std::abs(access.strides[axis]));
  return reductions == 0 && transposes && nest_.axes_with(Role::Serial) == 0
             ? copy
             : lane_by_lane(access, axis);
}

double CostModel::store(const Store& store, int axis) const {
  if (axis == kNone) return 1;
  if (varies_along(store.indirect, axis)) return std::numeric_limits<double>::infinity();
  const Access& access = nest_.accesses[store.access];
  if (access.strides[axis] != 1) return costs_.strided_store_factor * lane_by_lane(access, axis);
  const int64_t extent = nest_.axes[axis].extent;
  if (extent % lanes_ == 0) return 1;
  return 1 + costs_.partial_store / static_cast<double>(divide_up(extent, lanes_));
}

}  // namespace quickmatch::cpu
