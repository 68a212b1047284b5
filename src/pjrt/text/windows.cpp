#include "pjrt/text/windows.h"

#include <algorithm>
#include <limits>
#include <numeric>
#include <optional>

namespace quickmatch::pjrt {
namespace {

constexpr int64_t kMaxSlices = 64;

// A window's positions, visited forwards and from the longest stride to the shortest.
struct Ascending {
  Window window;   // has only the axes that move
  Dims axes;       // which of the original's those are
  Dims backwards;  // the original's axes that run backwards

  explicit Ascending(const Window& original) {
    for (int axis = 0; axis < original.rank(); ++axis) {
      if (original.shape[axis] == 1 || original.strides[axis] == 0) continue;
      axes.push_back(axis);
      if (original.strides[axis] < 0) backwards.push_back(axis);
    }
    const auto stride = [&](int64_t axis) { return std::abs(original.strides[axis]); };
    std::ranges::stable_sort(axes, std::greater(), stride);
    window.offset = original.lowest();
    for (const int64_t axis : axes) {
      window.shape.push_back(original.shape[axis]);
      window.strides.push_back(stride(axis));
    }
  }
};

// A box in an array, once that has been given `shape`.
struct Region {
  Dims shape;
  Box box;

  form::Slice slice() const {
    Dims limit;
    for (size_t dim = 0; dim < shape.size(); ++dim) {
      limit.push_back(box.start[dim] + (box.count[dim] - 1) * box.step[dim] + 1);
    }
    return {box.start, limit, box.step};
  }
};

// `window` is ascending. The array keeps its shape if it can, and is otherwise split at the
// greatest units that divide both the strides and each other.
std::optional<Region> region_of(const Window& window, DimsRef array_shape) {
  if (const auto box = as_box(window, array_shape)) return Region{Dims(array_shape), *box};
  const Window merged = coalesced(window);
  Dims shape;
  int64_t unit = product(array_shape);
  for (const int64_t stride : merged.strides) {
    const int64_t inner = std::gcd(unit, stride);
    shape.push_back(unit / inner);
    unit = inner;
  }
  if (unit > 1) shape.push_back(unit);
  if (const auto box = as_box(merged, shape)) return Region{shape, *box};
  return std::nullopt;
}

// In an ascending window, the shorter of the first two neighbouring axes that overlap.
std::optional<int> overlapping_axis(const Window& window) {
  int64_t reach = window.highest() - window.offset;
  for (int axis = 0; axis + 1 < window.rank(); ++axis) {
    reach -= window.strides[axis] * (window.shape[axis] - 1);
    if (window.strides[axis] > reach) continue;
    return window.shape[axis] < window.shape[axis + 1] ? axis : axis + 1;
  }
  return std::nullopt;
}

// The window's positions, as indices into the flattened array.
Term positions(Function& function, const Window& window) {
  const bool is_long = window.highest() > std::numeric_limits<int32_t>::max();
  const DType dtype = is_long ? DType::I64 : DType::I32;
  const auto splat = [&](int64_t number, DimsRef shape) {
    return broadcast(function.add(form::Constant{number}, {dtype, {}}), shape);
  };
  Term position = splat(window.offset, window.shape);
  for (int axis = 0; axis < window.rank(); ++axis) {
    if (window.shape[axis] == 1) continue;  // its stride may not fit the index type
    const Type line{dtype, {window.shape[axis]}};
    const Term along_axis =
        function.add(form::Elementwise{Op::Mul}, line,
                     {function.add(form::Iota{}, line), splat(window.strides[axis], line.shape)});
    position = function.add(form::Elementwise{Op::Add}, position.type(),
                            {position, broadcast(along_axis, window.shape, {axis})});
  }
  Dims shape = window.shape;
  shape.push_back(1);
  return reshaped(position, shape);
}

Term flattened(Term x) { return reshaped(x, {x.type().elements()}); }

Term read_region(Term x, const Region& region) {
  x = reshaped(x, region.shape);
  if (region.box.count == region.shape) return x;
  return x.function->add(region.slice(), {x.dtype(), region.box.count}, {x});
}

// Empty if the window, which is ascending, cannot be read as at most `max_boxes` slices.
std::optional<Term> read_boxes(Term x, const Window& window, int64_t max_boxes) {
  if (const auto region = region_of(window, x.shape())) {
    return reshaped(read_region(x, *region), window.shape);
  }
  const std::optional<int> axis = overlapping_axis(window);
  if (!axis || window.shape[*axis] > max_boxes) return std::nullopt;
  Window rest = window;
  rest.shape.erase(rest.shape.begin() + *axis);
  rest.strides.erase(rest.strides.begin() + *axis);
  Dims part_shape = window.shape;
  part_shape[*axis] = 1;
  Terms parts;
  for (; std::ssize(parts) < window.shape[*axis]; rest.offset += window.strides[*axis]) {
    const std::optional<Term> part = read_boxes(x, rest, max_boxes / window.shape[*axis]);
    if (!part) return std::nullopt;
    parts.push_back(reshaped(*part, part_shape));
  }
  return joined(parts, *axis);
}

// The indices of `numbers`, in ascending order of the numbers (an argsort).
Dims sorting_order(DimsRef numbers) {
  Dims order = counting(0, std::ssize(numbers));
  std::ranges::sort(order, {}, [&](int64_t index) { return numbers[index]; });
  return order;
}

std::optional<Term> splat_source(Term x) {
  const Instruction& source = x.function->instructions[x.id];
  if (!std::holds_alternative<form::Broadcast>(source.form)) return std::nullopt;
  const Term operand{x.function, source.operands[0]};
  return operand.shape().empty() ? std::optional(operand) : std::nullopt;
}

Term padded(Term part, Term fill, const Region& region) {
  const form::Slice slice = region.slice();
  form::Pad pad{.low = slice.start};
  for (size_t dim = 0; dim < region.shape.size(); ++dim) {
    pad.high.push_back(region.shape[dim] - slice.limit[dim]);
    pad.interior.push_back(slice.step[dim] - 1);
  }
  return part.function->add(pad, {part.dtype(), region.shape}, {part, fill});
}

Term write_box(Term x, Term part, const Region& region) {
  Function& function = *x.function;
  if (region.box.count == region.shape) return part;
  if (const std::optional<Term> fill = splat_source(x)) return padded(part, *fill, region);
  Terms operands{reshaped(x, region.shape), part};
  for (const int64_t start : region.box.start) {
    operands.push_back(function.add(form::Constant{start}, {DType::I64, {}}));
  }
  if (product(region.box.step) == 1) {
    return function.add(form::DynamicUpdateSlice{}, operands[0].type(), operands);
  }
  const auto flag = [&](int value) { return function.add(form::Constant{value}, {DType::Bool}); };
  const Term is_written = padded(broadcast(flag(1), region.box.count), flag(0), region);
  const Term spread = padded(part, zeros(function, {x.dtype(), {}}), region);
  return function.add(form::Elementwise{Op::Select}, spread.type(),
                      {is_written, spread, operands[0]});
}

}  // namespace

Term read_window(Term x, const Window& window) {
  Function& function = *x.function;
  const Type type{x.dtype(), window.shape};
  if (type.elements() == 0) return zeros(function, type);
  const Ascending ascending(window);
  const std::optional<Term> boxes = read_boxes(x, ascending.window, kMaxSlices);
  if (!boxes)
    return function.add(form::Gather{}, type, {flattened(x), positions(function, window)});

  Term result = transposed(*boxes, sorting_order(ascending.axes));
  Dims moving = ascending.axes;
  std::ranges::sort(moving);
  const bool repeats = result.type().elements() < type.elements();
  result = repeats ? broadcast(result, window.shape, moving) : reshaped(result, window.shape);
  return reversed(result, ascending.backwards);
}

std::optional<Term> reduce_sliding(Term x, const Window& window, DimsRef dims, Combiner combiner,
                                   Term identity) {
  // Windows that lie side by side are a reshape, and an ordinary reduction.
  if (window.is_injective()) return std::nullopt;
  Window positions{.offset = window.offset};
  Window taps;
  for (int axis = 0; axis < window.rank(); ++axis) {
    Window& own = std::ranges::count(dims, axis) > 0 ? taps : positions;
    own.shape.push_back(window.shape[axis]);
    own.strides.push_back(window.strides[axis]);
  }
  const Dims shape = x.shape();
  const std::optional<Box> outer = as_box(positions, shape);
  const std::optional<Box> inner = as_box(taps, shape);
  if (!outer || !inner) return std::nullopt;

  Region covered{shape, {outer->start, {}, Dims(shape.size(), 1)}};
  Window in_order{positions.shape, Dims(positions.rank(), 0)};
  const Dims strides = row_major_strides(outer->count);
  for (size_t dim = 0; dim < shape.size(); ++dim) {
    covered.box.count.push_back((outer->count[dim] - 1) * outer->step[dim] +
                                (inner->count[dim] - 1) * inner->step[dim] + 1);
    if (outer->start[dim] + covered.box.count[dim] > shape[dim]) return std::nullopt;
    if (outer->axis[dim] >= 0) in_order.strides[outer->axis[dim]] = strides[dim];
  }
  const form::ReduceWindow how{combiner, inner->count, outer->step, inner->step,
                               Dims(shape.size(), 0)};
  return read_window(
      x.function->add(how, {x.dtype(), outer->count}, {read_region(x, covered), identity}),
      in_order);
}

Term write_window(Term x, Term part, const Window& window) {
  Function& function = *x.function;
  if (product(window.shape) == 0) return x;
  const Ascending ascending(window);
  const std::optional<Region> region = region_of(ascending.window, x.shape());
  // A box that is mostly gaps, such as a diagonal, is cheaper to scatter.
  if (!region || product(region->box.step) > kMaxSlices) {
    const Term flat = flattened(x);
    return reshaped(function.add(form::Scatter{Combiner::Replace, true}, flat.type(),
                                 {flat, positions(function, window), part}),
                    x.shape());
  }
  Dims order = ascending.axes;
  for (int axis = 0; axis < window.rank(); ++axis) {
    if (window.shape[axis] == 1) order.insert(order.begin() + axis, axis);
  }
  part = transposed(reversed(part, ascending.backwards), order);
  return reshaped(write_box(x, reshaped(part, region->box.count), *region), x.shape());
}

}  // namespace quickmatch::pjrt
