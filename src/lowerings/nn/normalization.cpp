// Layer, group, batch and weight normalization.
#include "lowerings/arithmetic.h"
#include "lowerings/promotion.h"
#include "lowerings/shapes.h"

namespace quickmatch::lowering {
namespace {

// Parameters and statistics have the input's type, or may all be f32 if the input is a 16-bit
// float.
DType parameter_type(Value x, Values parameters, DimsRef shape) {
  decline_unless(is_float(x.dtype()));
  std::optional<DType> dtype;
  for (const Value parameter : parameters) {
    if (!parameter) continue;
    dtype = dtype.value_or(parameter.dtype());
    decline_unless(parameter.type() == Type{*dtype, Dims(shape)});
  }
  decline_unless(!dtype || dtype == x.dtype() || dtype == math_type(x.dtype()));
  return dtype.value_or(x.dtype());
}

struct Statistics : Moments {
  Statistics(Value x, DimsRef dims, Scalar eps)
      : Moments(x, dims), scale(1 / sqrt(variance + eps.as(x.dtype()))) {}

  Value scale;
};

Value times(Value x, Value weight) { return weight ? x * weight : x; }

Value affine(Value x, Value weight, Value bias) {
  if (weight && bias) return mul_add(x, weight, bias);
  return bias ? x + bias : times(x, weight);
}

// The gradient of x, from that of `normalized`, which is (x - mean) * scale over `dims`.
Value through_statistics(Value grad, Value normalized, Value scale, DimsRef dims) {
  return mul_add(normalized, -mean(grad * normalized, dims, true), grad - mean(grad, dims, true)) *
         scale;
}

std::array<Value, 3> gradients(std::array<Value, 3> all, DimsRef wanted, DType input,
                               const Type& parameter) {
  std::array<Value, 3> chosen;
  if (wanted[0] != 0) chosen[0] = convert(all[0], input);
  for (const int index : {1, 2}) {
    if (wanted[index] != 0)
      chosen[index] = convert(reshape(all[index], parameter.shape), parameter.dtype);
  }
  return chosen;
}

Dims layer_dims(Value x, DimsRef shape) {
  decline_if_empty(shape);
  decline_unless(!shape.empty() && DimsRef(x.shape()).take_back(shape.size()) == shape);
  return dims_between(x.rank() - std::ssize(shape), x.rank());
}

const Registrar layers([] {
  lower("native_layer_norm", [](Value input, DimsRef shape, Value weight, Value bias, Scalar eps) {
    const DType saved = parameter_type(input, {weight, bias}, shape);
    const Value x = widen(input);
    const Statistics statistics(x, layer_dims(x, shape), eps);
    const Value y = affine((x - statistics.center) * statistics.scale, widen(weight), widen(bias));
    return std::array{convert(y, input.dtype()), convert(statistics.center, saved),
                      convert(statistics.scale, saved)};
  });

  lower("native_layer_norm_backward", [](Value grad, Value x, DimsRef shape, Value center,
                                         Value scale, Value weight, Value bias, DimsRef wanted) {
    const DType dtype = parameter_type(x, {weight, bias}, shape);
    decline_unless(grad.type() == x.type() && (weight || wanted[1] == 0) &&
                   (bias || wanted[2] == 0));
    const Dims dims = layer_dims(x, shape);
    const Dims rows = dims_between(0, dims.front());
    const Value dy = widen(grad);
    const Value normalized = (widen(x) - widen(center)) * widen(scale);
    return gradients({through_statistics(times(dy, widen(weight)), normalized, widen(scale), dims),
                      sum(dy * normalized, rows), sum(dy, rows)},
                     wanted, x.dtype(), {dtype, Dims(shape)});
  });
});

// Group norm sums each channel first, and broadcasts a group's statistics back to its channels. So
// the large arrays are never reshaped, and the groups do not split their loops in any layout.
struct Groups {
  Groups(Value x, int64_t batch, int64_t channels, int64_t area, int64_t count)
      : rank(x.rank()), area(area) {
    decline_if_empty({channels, area});
    decline_unless(x.rank() >= 2 && x.size(0) == batch && x.size(1) == channels &&
                   x.elements() == batch * channels * area && count > 0 && channels % count == 0);
    shape = {batch, count, channels / count};
  }

  // From [batch, channels, ...] to [batch, channels], from that to [batch, groups], and back.
  Value channel_sums(Value x) const { return sum(x, dims_between(2, rank)); }
  Value group_means(Value sums) const { return sum(reshape(sums, shape), {2}) / (shape[2] * area); }
  Value by_channel(Value statistic) const {
    return reshape(broadcast_to(unsqueeze(statistic, 2), shape), {shape[0], shape[1] * shape[2]});
  }
  Value broadcast(Value statistic, Value weight = {}) const {
    return aligned_at(times(by_channel(statistic), weight), 0, rank);
  }

  int64_t rank;
  int64_t area;
  Dims shape;
};

const Registrar groups([] {
  lower("native_group_norm", [](Call& call, const Tensor& input, Value weight, Value bias,
                                int64_t batch, int64_t channels, int64_t area, int64_t count,
                                Scalar eps) {
    const DType saved = parameter_type(input, {weight, bias}, {channels});
    const Groups split(input, batch, channels, area, count);
    const Value x = widen(input);
    const auto [center, variance] = Moments(
        x, [&](Value y) { return split.group_means(split.channel_sums(y)); },
        [&](Value y) { return split.broadcast(y); });
    const Value scale = 1 / sqrt(variance + eps.as(x.dtype()));
    const Value y = affine(x - split.broadcast(center), split.broadcast(scale, widen(weight)),
                           bias ? aligned_at(widen(bias), 1, x.rank()) : bias);
    call.lay_out(0, Strides::MemoryFormat, input);
    return std::array{convert(y, input.dtype()), convert(center, saved), convert(scale, saved)};
  });

  lower("native_group_norm_backward",
        [](Call& call, Value grad, const Tensor& x, Value center, Value inverse_std, Value weight,
           int64_t batch, int64_t channels, int64_t area, int64_t count, DimsRef wanted) {
          const DType dtype = parameter_type(x, {weight}, {channels});
          decline_unless(grad.type() == x.type());
          const Groups split(x, batch, channels, area, count);
          const Value dy = widen(grad);
          const Value scale = widen(inverse_std);
          const Value centered = widen(x) - split.broadcast(widen(center));
          // Each sample's contribution to the parameters' gradients.
          const Value by_bias = split.channel_sums(dy);
          const Value by_weight = split.channel_sums(dy * centered) * split.by_channel(scale);
          const auto share = [&](Value sums) {
            return -scale * split.group_means(times(sums, widen(weight)));
          };
          const Value dx = mul_add(dy, split.broadcast(scale, widen(weight)),
                                   mul_add(centered, split.broadcast(share(by_weight) * scale),
                                           split.broadcast(share(by_bias))));
          call.lay_out(0, Strides::MemoryFormat, x);
          return gradients({dx, sum(by_weight, {0}), sum(by_bias, {0})}, wanted, x.dtype(),
                           {dtype, {channels}});
        });
});

Dims all_but_channels(Value x) {
  decline_if_empty(x.shape());
  decline_unless(x.rank() >= 2);
  return concat_dims({0}, dims_between(2, x.rank()));
}

Value by_channel(Value parameter, Value x) {
  return parameter ? aligned_at(flattened(widen(parameter)), 1, x.rank()) : parameter;
}

std::array<Value, 3> batch_norm(Call& call, const Tensor& input, Value weight, Value bias,
                                const Tensor& running_mean, const Tensor& running_variance,
                                bool training, Scalar momentum, Scalar eps) {
  const Dims dims = all_but_channels(input);
  const DType saved =
      parameter_type(input, {weight, bias, running_mean, running_variance}, {input.size(1)});
  decline_unless(bool(running_mean) == bool(running_variance) && (training || running_mean));
  const Value x = widen(input);
  call.lay_out(0, Strides::MemoryFormat, input);

  if (!training) {
    // A single multiply-add, which can fuse into the epilogue of a preceding convolution.
    const Value scale = times(1 / sqrt(widen(running_variance) + eps.as(x.dtype())), widen(weight));
    const Value moved = widen(running_mean) * scale;
    const Value y =
        mul_add(x, by_channel(scale, x), by_channel(bias ? widen(bias) - moved : -moved, x));
    const Value empty = full(call.graph, {saved, {0}}, 0);
    return {convert(y, input.dtype()), empty, empty};
  }

  const Statistics statistics(x, dims, eps);
  if (running_mean) {
    const Value rate = momentum.as(x.dtype());
    const auto update_running = [&](const Tensor& running, Value latest) {
      call.write(running, convert(rate * flattened(latest) + (1 - rate) * widen(running), saved));
    };
    const auto count = static_cast<double>(elements_along(x, dims));
    update_running(running_mean, statistics.center);
    update_running(running_variance, statistics.variance * (count / (count - 1)));
  }
  const Value y = affine(x - statistics.center, times(statistics.scale, by_channel(weight, x)),
                         by_channel(bias, x));
  return {convert(y, input.dtype()), convert(flattened(statistics.center), saved),
          convert(flattened(statistics.scale), saved)};
}

const Registrar batches([] {
  lower("native_batch_norm _native_batch_norm_legit", batch_norm);
  lower("_native_batch_norm_legit.no_stats",
        [](Call& call, const Tensor& x, Value weight, Value bias, bool training, Scalar momentum,
           Scalar eps) {
          return batch_norm(call, x, weight, bias, {}, {}, training, momentum, eps);
        });

  lower("native_batch_norm_backward", [](Call& call, Value grad, const Tensor& x, Value weight,
                                         Value running_mean, Value running_variance,
                                         Value saved_mean, Value saved_scale, bool training,
                                         Scalar eps, DimsRef wanted) {
    const Dims dims = all_but_channels(x);
    const DType dtype = parameter_type(x, {weight, running_mean, running_variance}, {x.size(1)});
    decline_unless(grad.type() == x.type() &&
                   (training ? saved_mean && saved_scale : running_mean && running_variance));
    const Value dy = widen(grad);
    const Value centered = widen(x) - by_channel(training ? saved_mean : running_mean, x);
    const Value scale = by_channel(
        training ? saved_scale : 1 / sqrt(widen(running_variance) + eps.as(dy.dtype())), x);
    // The input's gradient reuses the two sums that are the parameters' gradients.
    const Value bias_grad = sum(dy, dims, true);
    const Value weight_grad = sum(dy * centered, dims, true) * scale;
    const int64_t count = elements_along(x, dims);
    const Value direct =
        training ? mul_add(centered, weight_grad * scale / -count, dy - bias_grad / count) : dy;
    call.lay_out(0, Strides::MemoryFormat, x);
    return gradients({direct * times(scale, by_channel(weight, x)), weight_grad, bias_grad}, wanted,
                     x.dtype(), {dtype, {x.size(1)}});
  });
});

Dims all_but(Value x, int64_t dim) {
  decline_unless(x.rank() > 0 && (dim == 0 || dim == x.rank() - 1));
  return concat_dims(dims_between(0, dim), dims_between(dim + 1, x.rank()));
}

const Registrar weights([] {
  lower("_weight_norm_interface", [](Value direction, Value length, int64_t dim) {
    const Math math(Domain::Floats, {direction, length});
    const Value norm = vector_norm(math(direction), 2, all_but(direction, dim), true);
    decline_unless(length.shape() == norm.shape());
    return std::array{math.result(math(direction) * (math(length) / norm)), norm};
  });
  lower("_weight_norm_interface_backward", [](Value grad, Value direction, Value length,
                                              Value saved_norm, int64_t dim) {
    const Math math(Domain::Floats, {grad, direction, length});
    const Value norm = widen(saved_norm);
    const Value along = sum(math(grad) * math(direction), all_but(direction, dim), true) / norm;
    const Value across = math(grad) - math(direction) * (along / norm);
    return std::array{math.result(across * (math(length) / norm)), math.result(along)};
  });
});

}  // namespace
}  // namespace quickmatch::lowering
