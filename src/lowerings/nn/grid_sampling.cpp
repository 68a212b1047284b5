// Interpolation at the points of a grid, in two or three dimensions.
#include <llvm/ADT/STLExtras.h>

#include "lowerings/arithmetic.h"
#include "lowerings/promotion.h"
#include "lowerings/shapes.h"

namespace quickmatch::lowering {
namespace {

// ATen's numbering.
enum class Filter : uint8_t { Linear, Nearest, Cubic };
enum class Border : uint8_t { Zeros, Clamp, Reflect };

struct Options {
  Filter filter;
  Border border;
  bool align_corners;
};

// A position in pixels, and its derivative by the grid's coordinate.
struct Position {
  Value place;
  Value slope;
};

Position apply_border(Position position, double size, const Options& options) {
  if (options.border == Border::Zeros) return position;
  auto [place, slope] = position;
  const double low = options.align_corners ? 0 : -0.5;
  const double span = options.align_corners ? size - 1 : size;
  if (options.border == Border::Reflect && span > 0) {
    const Value distance = abs(place - low);
    const Value rest = distance - trunc(distance / (2 * span)) * (2 * span);
    slope = where((place < low) ^ (rest > span), -slope, slope);
    place = minimum(rest, 2 * span - rest) + low;
  }
  return {where(place > 0, minimum(place, size - 1), 0),
          where((place > 0) & (place < size - 1), slope, 0)};
}

// The pixels that each point reads along one axis, with their weights and those weights' slopes.
struct Axis {
  Value sources, inside, weights, slopes;
};

// `offset` counts the axis's taps from zero.
Axis axis_taps(Value coordinate, Value offset, double size, const Options& options) {
  const double scale = (options.align_corners ? size - 1 : size) / 2;
  const Value unclipped = (coordinate + 1) * scale - (options.align_corners ? 0 : 0.5);
  Position position{unclipped, constant_like(coordinate, scale)};
  if (options.filter != Filter::Cubic) position = apply_border(position, size, options);
  const auto [place, slope] = position;

  Axis axis{.sources = round(place),
            .weights = constant_like(place, 1),
            .slopes = constant_like(place, 0)};
  if (options.filter == Filter::Linear) {
    axis.sources = floor(place) + offset;
    axis.weights = 1 - abs(place - axis.sources);
    axis.slopes = (2 * offset - 1) * slope;
  } else if (options.filter == Filter::Cubic) {
    const Value source = floor(place) + (offset - 1);
    axis.sources = apply_border({source, slope}, size, options).place;
    axis.weights = cubic_weight(abs(place - source));
    axis.slopes = cubic_slope(abs(place - source)) * where(offset < 2, slope, -slope);
  }
  axis.inside = (axis.sources >= 0) & (axis.sources < size);
  axis.sources = convert(where(axis.inside, axis.sources, 0), DType::I64);
  return axis;
}

// Works on [batch, points..., taps..., channels], so that the channels of a pixel share its address
// and its weight, and fill a vector.
class Sampler {
 public:
  Sampler(Value x, Value grid, int rank, int64_t filter, int64_t border, bool align_corners) {
    decline_unless(x.rank() == rank + 2 && grid.rank() == x.rank() && grid.size(0) == x.size(0) &&
                   grid.shape().back() == rank);
    decline_if_empty(x.shape());
    decline_if_empty(grid.shape());
    decline_unless(filter >= 0 && filter <= 2 && border >= 0 && border <= 2);
    decline_unless(rank == 2 || filter != 2, "it interpolates cubically in three dimensions");
    const Options options{static_cast<Filter>(filter), static_cast<Border>(border), align_corners};
    const int64_t count = std::array{2, 1, 4}[filter];
    const int64_t channels = 1 + 2 * rank;
    x_ = channels_last(x);
    taps_ = dims_between(1 + rank, channels);
    indices_.push_back(aligned_at(iota(x.graph(), {x.size(0)}, 0), 0, channels));
    for (int dim = 0; dim < rank; ++dim) {
      // A point's coordinates start from the last dimension.
      const Value coordinate = aligned_at(slice(grid, rank + 1, rank - 1 - dim, 1), 0, channels);
      const Value offset = aligned_at(iota(x.graph(), {count}, 0, x.dtype()), taps_[dim], channels);
      const Axis& axis = axes_.emplace_back(
          axis_taps(coordinate, offset, static_cast<double>(x.size(2 + dim)), options));
      indices_.push_back(axis.sources);
      inside_ = inside_ ? inside_ & axis.inside : axis.inside;
    }
    inside_ = unsqueeze(inside_, channels);
  }

  // PyTorch's kernel for images has its lanes along the points instead.
  bool has_few_channels() const { return x_.shape().back() < 8; }

  Value sample() const { return channels_first(sum(pixels() * weights(), taps_)); }

  Value input_gradient(Value grad) const {
    const Value shares = where(inside_, at_each_tap(grad) * weights(), 0);
    return channels_first(scatter(full_like(x_, 0), indices_, shares, Combiner::Add));
  }

  Value grid_gradient(Value grad) const {
    const Value by_weight = sum(at_each_tap(grad) * pixels(), {taps_.back() + 1}, true);
    std::vector<Value> parts;
    parts.reserve(axes_.size());
    for (const Axis& axis : llvm::reverse(axes_))
      parts.push_back(sum(by_weight * weights(&axis), taps_));
    return concat(parts, x_.rank() - 1);
  }

 private:
  static Value channels_last(Value x) {
    return permute(x, concat_dims(concat_dims({0}, dims_between(2, x.rank())), {1}));
  }
  static Value channels_first(Value x) {
    return permute(x, concat_dims({0, x.rank() - 1}, dims_between(1, x.rank() - 1)));
  }

  Value pixels() const { return where(inside_, gather(x_, indices_), 0); }
  Value at_each_tap(Value grad) const {
    Value expanded = channels_last(grad);
    for (const int64_t dim : taps_) expanded = unsqueeze(expanded, dim);
    return expanded;
  }

  // The taps' weights, or with `varied` their derivatives along that axis.
  Value weights(const Axis* varied = nullptr) const {
    Value total;
    for (const Axis& axis : axes_) {
      const Value factor = &axis == varied ? axis.slopes : axis.weights;
      total = total ? total * factor : factor;
    }
    return unsqueeze(total, total.rank());
  }

  Value x_;
  Dims taps_;
  std::vector<Axis> axes_;
  std::vector<Value> indices_;
  Value inside_;
};

const Registrar grid_sampling([] {
  for (const int rank : {2, 3}) {
    const std::string name = join_text("grid_sampler_", rank, "d");
    lower(name, [=](Call& call, Value x, Value grid, int64_t filter, int64_t border,
                    bool align_corners) {
      const Math math(Domain::Floats, {x, grid});
      const Sampler sampler(math(x), math(grid), rank, filter, border, align_corners);
      call.prefer_cpu_kernel_if(sampler.has_few_channels() && rank == 2 && !is_half(x.dtype()));
      return math.result(sampler.sample());
    });
    lower(name + "_backward", [=](Call& call, Value grad, Value x, Value grid, int64_t filter,
                                  int64_t border, bool align_corners, DimsRef wanted) {
      const Math math(Domain::Floats, {grad, x, grid});
      const Sampler sampler(math(x), math(grid), rank, filter, border, align_corners);
      call.prefer_cpu_kernel_if(sampler.has_few_channels() && rank == 2 && !is_half(x.dtype()));
      return std::array{wanted[0] != 0 ? math.result(sampler.input_gradient(math(grad))) : Value{},
                        math.result(sampler.grid_gradient(math(grad)))};
    });
  }
});

}  // namespace
}  // namespace quickmatch::lowering
