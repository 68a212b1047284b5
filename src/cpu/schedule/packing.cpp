#include "cpu/schedule/packing.h"

#include <algorithm>
#include <cstdlib>

#include "cpu/schedule/transpose_loads.h"
#include "cpu/schedule/vectorize.h"
#include "support/rounding.h"

namespace quickmatch::cpu {
namespace {

// The expression that widens the access's half-precision values, if they have no other use.
ExprId widened_value(const Nest& nest, int32_t access) {
  if (!is_half(nest.accesses[access].dtype)) return kNone;
  const auto is_loaded = [&](ExprId id) {
    return id != kNone && nest.exprs[id].is_load() && nest.exprs[id].value == access;
  };
  if (std::ranges::any_of(nest.stores, is_loaded, &Store::value)) return kNone;
  ExprId widened = kNone;
  for (ExprId id = 0; id < std::ssize(nest.exprs); ++id) {
    const Expr& expr = nest.exprs[id];
    if (std::ranges::none_of(expr.args, is_loaded)) continue;
    if (expr.op != Op::Convert || expr.dtype != DType::F32) return kNone;
    widened = id;
  }
  return widened;
}

ExprId load_of(const Nest& nest, int32_t access) {
  const auto is_load = [&](const Expr& expr) { return expr.is_load() && expr.value == access; };
  return static_cast<ExprId>(std::ranges::find_if(nest.exprs, is_load) - nest.exprs.begin());
}

// A copy that leaves the fields of each word as they are becomes a copy of words, which can be
// transposed in registers. Any other still reads whole words where it can.
void move_whole_words(Nest& copy) {
  const AxisSet unrolled = copy.unrolled_axes();
  if (unrolled == 0) return;
  const bool is_plain_copy = copy.exprs.size() == 1;
  Access& source =
      copy.accesses[is_plain_copy ? copy.exprs[0].value : largest_load(copy, copy.stores[0].value)];
  const auto fields = static_cast<int8_t>(kWordBits / source.bits());
  Window word = copy.window(source);
  for (int axis = 0; axis < copy.rank(); ++axis) {
    if (!(unrolled & source.axes() & only(axis))) word.shape[axis] = 1;
  }
  const int64_t count = product(word.shape);
  if (source.fields > 1 || fields <= 1 || source.dtype == DType::Bool || count % fields != 0 ||
      !word.is_injective() || word.lowest() != source.offset ||
      word.highest() != source.offset + count - 1) {
    return;
  }
  Access& packed = copy.accesses[copy.stores[0].access];
  bool is_aligned =
      is_plain_copy && packed.fields == fields && count == fields && source.offset % fields == 0;
  for (int axis = 0; axis < copy.rank(); ++axis) {
    is_aligned &= (unrolled & only(axis)) ? source.strides[axis] == packed.strides[axis]
                                          : source.strides[axis] % fields == 0;
  }
  if (!is_aligned) {
    source.fields = fields;
    return;
  }
  for (Access* access : {&source, &packed}) {
    access->dtype = DType::U32;
    access->fields = 1;
    access->offset /= fields;
    for (int64_t& stride : access->strides) stride /= fields;
  }
  copy.exprs[0].dtype = DType::U32;
  for (Axis& axis : copy.axes) {
    if (is_unrolled(axis.loop)) axis.extent = 1;
  }
  copy.coalesce();
}

void schedule_panel_copy(Nest& copy, int lanes, bool is_per_tile, const Tuning& tuning) {
  copy.schedule = {.lanes = lanes, .vectors = copy.output().panel_width / lanes};
  const Access& source = copy.accesses[largest_load(copy, copy.stores[0].value)];
  const bool is_narrow = copy.unrolled_axes() != 0 || source.panel_axis != kNone;
  if (!is_narrow) transpose_loads(copy, tuning);
  if (is_narrow && source.strides[copy.vector_axis()] != 1) {
    // It finishes one panel before it starts the next, as that is the order of its source.
    copy.set_rows(copy.axes_with(Loop::Plain), 1);
    copy.schedule.rows_inside = true;
  } else {
    copy.schedule.prefetches = is_per_tile && copy.schedule.rows == 1;
  }
}

// Of the innermost reduction loop that moves the access.
int64_t step_bytes(const Nest& nest, const Access& access) {
  for (int axis = nest.rank(); axis-- > 0 && nest.axes[axis].role == Role::Reduce;) {
    if (access.strides[axis] != 0) return std::abs(access.strides[axis]) * size_of(access.dtype);
  }
  return 0;
}

}  // namespace

bool pack_rows_if_contiguous(Nest& nest, int32_t access, const Tuning& tuning) {
  const int unit = unit_axis(nest.accesses[access]);
  if (unit == kNone || nest.axes[unit].loop != Loop::Row ||
      nest.axes[unit].extent < tuning.packing.min_row_strips * nest.schedule.rows) {
    return false;
  }
  for (Axis& axis : nest.axes) {
    if (axis.loop == Loop::Row && &axis != &nest.axes[unit]) axis.loop = Loop::Plain;
  }
  return true;
}

PackRequests plan_packs(Nest& nest, const Program& program, const Tuning& tuning) {
  const Tuning::Packing& packing = tuning.packing;
  PackRequests requests;
  const int column = nest.vector_axis();
  if (column == kNone) return requests;
  const Matmul matmul = nest.maps_lanes() ? match_matmul(nest, column) : Matmul{};
  for (int32_t index = 0; index < std::ssize(nest.accesses); ++index) {
    const Access& access = nest.accesses[index];
    const int64_t reuse = nest.reuse(access);
    if (access.array == kNone || access.is_write || reuse < packing.min_reuse ||
        nest.is_indirect(index) || access.array == nest.output().array)
      continue;
    const int64_t stride = access.strides[column];
    // A prepacked array is a copy already, which its packed form replaces at no cost.
    const bool is_free = program.arrays[access.array].kind == Array::Kind::Prepacked;
    const bool has_long_strides = (is_free || reuse >= packing.min_reuse_if_strided) &&
                                  step_bytes(nest, access) >= packing.long_stride_bytes;
    if ((stride != 0 && stride != 1) ||
        (index == matmul.panel && matmul.broadcast != kNone && has_long_strides)) {
      requests.push_back({index, Loop::Vector, widened_value(nest, index)});
    } else if (index == matmul.broadcast && matmul.rows != 0) {
      const ExprId widened = widened_value(nest, index);
      if (has_long_strides && pack_rows_if_contiguous(nest, index, tuning)) {
        requests.push_back({index, Loop::Row, widened});
      } else if (widened != kNone) {
        requests.push_back({index, Loop::Plain, widened});
      }
    }
  }
  return requests;
}

Nest pack(Nest& nest, const PackRequest& request, Program& program, ArrayId array,
          const Target& target, const Kernel* tiles) {
  // A whole operand is packed as it is. Converting it is left to its readers.
  const bool computes = tiles != nullptr && request.value != kNone;
  const ExprId value = computes ? request.value : load_of(nest, request.access);
  const AxisSet varies = nest.variation()[value];
  int along = kNone;
  for (int axis = 0; axis < nest.rank(); ++axis) {
    if (request.along != Loop::Plain && nest.axes[axis].loop == request.along) along = axis;
  }
  const bool has_panels =
      along != kNone && nest.axes[along].role == Role::Map && nest.has_reduction();
  int width = request.along == Loop::Row ? nest.schedule.rows : nest.schedule.columns();
  if (request.panel_width > 0) width = request.panel_width;

  // From the inside out: the fields of a word, the lanes, the reduction's loops, the panels, and
  // all the other loops.
  Access packed{.array = array, .dtype = nest.exprs[value].dtype, .strides = Dims(nest.rank(), 0)};
  int64_t size = 1;
  const auto extent = [&](int axis) {
    return tiles != nullptr ? tiles->tile_extent(nest.axes[axis]) : nest.axes[axis].extent;
  };
  const auto lay = [&](int axis) {
    if (!(varies & only(axis)) || packed.strides[axis] != 0) return;
    packed.strides[axis] = size;
    size *= extent(axis);
  };
  if (has_panels) {
    packed.fields = static_cast<int8_t>(request.fields);
    for (int axis = nest.rank() - (request.interleaves_fields ? 1 : 0);
         axis-- > 0 && size < request.fields;) {
      if (is_unrolled(nest.axes[axis].loop)) lay(axis);
    }
    if (request.interleaves_fields) lay(nest.rank() - 1);
    size *= width;
  } else if (along != kNone) {
    lay(along);
  }
  for (int axis = nest.rank(); axis-- > 0 && nest.axes[axis].role == Role::Reduce;) lay(axis);
  const int64_t depth = size;
  if (has_panels) {
    packed.panel_axis = static_cast<int8_t>(along);
    packed.panel_width = static_cast<int16_t>(width);
    packed.strides[along] = size / width;
    // Panels narrower than a register tile are padded to the widest tile that may read them.
    size *= round_up(extent(along), request.panel_width > 0 ? kMaxTileColumns : width) / width;
  }
  for (int axis = nest.rank(); axis-- > 0;) lay(axis);
  if (!has_panels && nest.schedule.uses_matrix_unit()) size += nest.schedule.rows * depth;
  program.arrays[array].bytes = packed.bytes(size);

  Nest copy{.accesses = nest.accesses, .exprs = nest.exprs, .origin = nest.origin};
  for (int axis = 0; axis < nest.rank(); ++axis) {
    Loop loop =
        has_panels && is_unrolled(nest.axes[axis].loop) ? nest.axes[axis].loop : Loop::Plain;
    if (loop == Loop::Word && (packed.fields != extent(axis) || !computes)) loop = Loop::Unrolled;
    copy.axes.push_back({.extent = (varies & only(axis)) ? nest.axes[axis].extent : 1,
                         .loop = has_panels && axis == along ? Loop::Vector : loop,
                         .tile = tiles == nullptr ? int8_t{kNone} : nest.axes[axis].tile});
  }
  copy.store(packed, value);
  copy.prune();
  copy.coalesce();
  if (has_panels) {
    move_whole_words(copy);
    schedule_panel_copy(copy, request.along == Loop::Row ? width : nest.schedule.lanes,
                        tiles != nullptr, target.tuning);
  } else {
    vectorize(copy, program, target);
  }

  if (computes) {
    nest.exprs[value] = {
        .kind = Expr::Kind::Load, .dtype = packed.dtype, .value = nest.add(packed)};
  } else {
    nest.accesses[request.access] = packed;
  }
  return copy;
}

}  // namespace quickmatch::cpu
