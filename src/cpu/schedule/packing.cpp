#include "cpu/schedule/packing.h"

#include <algorithm>
#include <cstdlib>

#include "cpu/schedule/transpose_loads.h"
#include "cpu/schedule/vectorize.h"
#include "support/rounding.h"

namespace quickmatch::cpu {
namespace {

bool is_only_widened(const Nest& nest, int32_t access) {
  if (!is_half(nest.accesses[access].dtype)) return false;
  const auto is_loaded = [&](ExprId id) {
    return id != kNone && nest.exprs[id].is_load() && nest.exprs[id].value == access;
  };
  return std::ranges::none_of(nest.stores, is_loaded, &Store::value) &&
         std::ranges::all_of(nest.exprs, [&](const Expr& expr) {
           return std::ranges::none_of(expr.args, is_loaded) ||
                  (expr.op == Op::Convert && expr.dtype == DType::F32);
         });
}

// Of the innermost reduction loop that moves the access.
int64_t step_bytes(const Nest& nest, const Access& access) {
  for (int axis = nest.rank(); axis-- > 0 && nest.axes[axis].role == Role::Reduce;) {
    if (access.strides[axis] != 0) return std::abs(access.strides[axis]) * size_of(access.dtype);
  }
  return 0;
}

}  // namespace

PackRequests plan_packs(Nest& nest, const Program& program, const Tuning& tuning) {
  const Tuning::Packing& packing = tuning.packing;
  PackRequests requests;
  const int column = nest.vector_axis();
  if (column == kNone || nest.axes_with(Role::Serial) != 0) return requests;
  const Matmul matmul = nest.maps_lanes() ? match_matmul(nest, column) : Matmul{};
  for (int32_t index = 0; index < std::ssize(nest.accesses); ++index) {
    const Access& access = nest.accesses[index];
    const int64_t reuse = nest.reuse(access);
    if (access.array == kNone || access.is_write || reuse < packing.min_reuse ||
        nest.is_indirect(index))
      continue;
    const int64_t stride = access.strides[column];
    // A prepacked array is a copy already, which its packed form replaces at no cost.
    const bool is_free = program.arrays[access.array].kind == Array::Kind::Prepacked;
    const bool has_long_strides = (is_free || reuse >= packing.min_reuse_if_strided) &&
                                  step_bytes(nest, access) >= packing.long_stride_bytes;
    if ((stride != 0 && stride != 1) ||
        (index == matmul.panel && matmul.broadcast != kNone && has_long_strides)) {
      requests.push_back({index, Loop::Vector});
    } else if (index == matmul.broadcast && matmul.rows != 0) {
      const int unit = unit_axis(access);
      if (has_long_strides && unit != kNone && nest.axes[unit].loop == Loop::Row &&
          nest.axes[unit].extent >= packing.min_row_strips * nest.schedule.rows) {
        for (Axis& axis : nest.axes) {
          if (axis.loop == Loop::Row && &axis != &nest.axes[unit]) axis.loop = Loop::Plain;
        }
        requests.push_back({index, Loop::Row});
      } else if (is_only_widened(nest, index)) {
        requests.push_back({index, Loop::Plain});
      }
    }
  }
  return requests;
}

Nest pack(Nest& nest, const PackRequest& request, Program& program, ArrayId array,
          const Target& target, const Kernel* tiles) {
  const Access source = nest.accesses[request.access];
  const bool widens = tiles != nullptr && is_only_widened(nest, request.access);
  int along = kNone;
  for (int axis = 0; axis < nest.rank(); ++axis) {
    if (request.along != Loop::Plain && nest.axes[axis].loop == request.along) along = axis;
  }
  const bool has_panels =
      along != kNone && nest.axes[along].role == Role::Map && nest.has_reduction();
  const int width = request.along == Loop::Row ? nest.schedule.rows : nest.schedule.columns();

  // From the inside out: the lanes, the reduction's loops, the panels, and all the other loops.
  Access packed{
      .array = array, .dtype = widens ? DType::F32 : source.dtype, .strides = Dims(nest.rank(), 0)};
  int64_t size = has_panels ? width : 1;
  const auto extent = [&](int axis) {
    return tiles != nullptr ? tiles->tile_extent(nest.axes[axis]) : nest.axes[axis].extent;
  };
  const auto lay = [&](int axis) {
    if (source.strides[axis] == 0 || packed.strides[axis] != 0) return;
    packed.strides[axis] = size;
    size *= extent(axis);
  };
  if (along != kNone && !has_panels) lay(along);
  for (int axis = nest.rank(); axis-- > 0 && nest.axes[axis].role == Role::Reduce;) lay(axis);
  if (has_panels) {
    packed.panel_axis = static_cast<int8_t>(along);
    packed.strides[along] = size / width;
    size *= divide_up(extent(along), width);
  }
  for (int axis = nest.rank(); axis-- > 0;) lay(axis);
  program.arrays[array].bytes = size * size_of(packed.dtype);

  Nest copy{.origin = nest.origin};
  copy.accesses.reserve(2);
  for (int axis = 0; axis < nest.rank(); ++axis) {
    copy.axes.push_back({.extent = source.strides[axis] == 0 ? 1 : nest.axes[axis].extent,
                         .loop = has_panels && axis == along ? Loop::Vector : Loop::Plain,
                         .tile = tiles == nullptr ? int8_t{kNone} : nest.axes[axis].tile});
  }
  const ExprId loaded = copy.load(source);
  copy.store(packed, widens ? copy.apply(Op::Convert, DType::F32, loaded) : loaded);
  copy.coalesce();
  if (has_panels) {
    copy.schedule = request.along == Loop::Row
                        ? Schedule{.lanes = width}
                        : Schedule{.lanes = nest.schedule.lanes, .vectors = nest.schedule.vectors};
    transpose_loads(copy, target.tuning);
    copy.schedule.prefetches = tiles != nullptr && copy.schedule.rows == 1;
  } else {
    vectorize(copy, program, target);
  }

  nest.accesses[request.access] = packed;
  for (Expr& expr : nest.exprs) {
    if (expr.is_load() && expr.value == request.access) expr.dtype = packed.dtype;
  }
  return copy;
}

}  // namespace quickmatch::cpu
