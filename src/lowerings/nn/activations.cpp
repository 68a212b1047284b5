// Activation functions and their gradients.
#include <numbers>

#include "lowerings/arithmetic.h"
#include "lowerings/promotion.h"
#include "lowerings/shapes.h"

namespace quickmatch::lowering {
namespace {

using enum Domain;

constexpr double kSqrtHalf = std::numbers::sqrt2 / 2;
constexpr double kNormalPeak = std::numbers::inv_sqrtpi * kSqrtHalf;

// (1 + tanh(u)) / 2 is sigmoid(2u), so tanh-GELU is x * sigmoid(x * (kLinear + kCubic * x^2)).
constexpr double kLinear = 4 * kNormalPeak;
constexpr double kCubic = 0.044715 * kLinear;
Value gelu_odds(Value x) { return exp(x * mul_add(square(x), -kCubic, -kLinear)); }

Value normal_cdf(Value x) { return mul_add(erf(x * kSqrtHalf), 0.5, 0.5); }

bool is_tanh(std::string_view approximate) {
  decline_unless(approximate == "tanh" || approximate == "none");
  return approximate == "tanh";
}

Value gelu_slope(Value x, bool approximate) {
  if (!approximate) return mul_add(x * kNormalPeak, exp(square(x) * -0.5), normal_cdf(x));
  const Value gate = 1 / (1 + gelu_odds(x));
  return mul_add(gate * (1 - gate), x * mul_add(square(x), 3 * kCubic, kLinear), gate);
}

const Registrar sigmoids([] {
  lower_unary("sigmoid", Reals, sigmoid);
  lower_binary("sigmoid_backward", Floats, [](Value grad, Value y) { return grad * (1 - y) * y; });
  lower_binary("tanh_backward", Floats,
               [](Value grad, Value y) { return grad * mul_add(-y, y, 1); });

  lower("logit", Strides::Elementwise,
        [](Call& call, const Tensor& input, std::optional<Scalar> eps) {
          const Math math(call, Reals, {input});
          Value x = math(input);
          if (eps && *eps >= 0) {
            const Value low = math(math(*eps));
            x = where(x < low, low, minimum(x, math(1 - low)));
          }
          return math.result(log(x / (1 - x)));
        });

  lower_unary("silu", Floats, [](Value x) { return x / (1 + exp(-x)); });
  lower_binary("silu_backward", Floats, [](Value grad, Value x) {
    const Value gate = sigmoid(x);
    return grad * gate * mul_add(x, 1 - gate, 1);
  });
  lower_unary("mish", Floats, [](Value x) { return x * tanh(log1p(exp(x))); });
  lower_binary("mish_backward", Floats, [](Value grad, Value x) {
    const Value gate = tanh(log1p(exp(x)));
    return grad * (gate + x * sigmoid(x) * (1 - square(gate)));
  });

  lower("gelu", [](Value input, std::string_view approximate) {
    const Math math(Floats, {input});
    const Value x = math(input);
    return math.result(is_tanh(approximate) ? x / (1 + gelu_odds(x)) : x * normal_cdf(x));
  });
  lower("gelu_backward", [](Value grad, Value x, std::string_view approximate) {
    const Math math(Floats, {grad, x});
    return math.result(math(grad) * gelu_slope(math(x), is_tanh(approximate)));
  });

  lower("glu", [](Value x, int64_t dim) {
    const Math math(Floats, {x});
    dim = wrap_dim(dim, x.rank());
    const int64_t half = x.size(dim) / 2;
    return math.result(math(slice(x, dim, 0, half)) * sigmoid(math(slice(x, dim, half, half))));
  });
  lower("glu_backward", [](Value grad, Value x, int64_t dim) {
    const Math math(Floats, {grad, x});
    dim = wrap_dim(dim, x.rank());
    decline_unless(x.rank() > 0 && x.size(dim) % 2 == 0);
    const int64_t half = x.size(dim) / 2;
    const Value gate = sigmoid(math(slice(x, dim, half, half)));
    const Value gated = math(grad) * gate;
    return math.result(concat({gated, gated * (1 - gate) * math(slice(x, dim, 0, half))}, dim));
  });
});

const Registrar smooth_rectifiers([] {
  lower("log_sigmoid_forward", [](Value input) {
    const Math math(Floats, {input});
    const Value tail = exp(-abs(math(input)));
    return std::array{math.result(minimum(math(input), 0) - log1p(tail)), math.result(tail)};
  });
  lower_binary("log_sigmoid_backward", Floats,
               [](Value grad, Value x) { return grad * sigmoid(-x); });

  lower("softplus", [](Value x, Scalar beta, Scalar threshold) {
    const Math math(Floats, {x});
    const Value scaled = math(x) * math(beta);
    return math.result(where(scaled > math(threshold), math(x), log1p(exp(scaled)) / math(beta)));
  });
  lower("softplus_backward", [](Value grad, Value x, Scalar beta, Scalar threshold) {
    const Math math(Floats, {grad, x});
    const Value scaled = math(x) * math(beta);
    return math.result(math(grad) * where(scaled > math(threshold), 1, sigmoid(scaled)));
  });

  lower("elu", [](Value input, Scalar alpha, Scalar scale, Scalar input_scale) {
    const Math math(Floats, {input});
    const Value x = math(input);
    const Value negative = expm1(x * math(input_scale)) * (math(alpha) * math(scale));
    return math.result(where(x < 0, negative, x * math(scale)));
  });
  lower("elu_backward", [](Value grad, Scalar alpha, Scalar scale, Scalar input_scale,
                           bool is_result, Value saved) {
    const Math math(Floats, {grad, saved});
    decline_unless(!is_result || alpha >= 0);
    const Value x = math(saved);
    const Value negative_scale = math(alpha) * math(scale);
    const Value slope =
        is_result ? x + negative_scale : negative_scale * exp(x * math(input_scale));
    return math.result(math(grad) * where(x <= 0, slope * math(input_scale), math(scale)));
  });
});

const Registrar rectifiers([] {
  lower_unary("relu", Numbers, [](Value x) { return maximum(x, 0); });
  lower("threshold", [](Value x, Scalar threshold, Scalar fill) {
    const Math math(Numbers, {x});
    return where(math(x) <= math(threshold), checked_scalar(fill, x.dtype()), x);
  });
  lower("threshold_backward", [](Value grad, Value x, Scalar threshold) {
    const Math math(Numbers, {grad, x});
    return where(math(x) <= (threshold == 0 ? constant_like(math(x), 0) : math(threshold)), 0,
                 grad);
  });

  lower("leaky_relu", [](Value x, Scalar slope) {
    const Math math(Floats, {x});
    return math.result(where(math(x) > 0, math(x), math(x) * math(slope)));
  });
  lower("leaky_relu_backward", [](Value grad, Value x, Scalar slope, bool is_result) {
    decline_unless(!is_result || slope >= 0);
    const Math math(Floats, {grad, x});
    return math.result(where(math(x) > 0, math(grad), math(grad) * math(slope)));
  });
  lower("_prelu_kernel", Strides::Preserve, [](Value x, Value slope) {
    const Math math(Floats, {x, slope});
    return math.result(where(math(x) > 0, math(x), math(x) * math(slope)));
  });
  lower("_prelu_kernel_backward", Strides::Elementwise, [](Value grad, Value x, Value slope) {
    const Math math(Floats, {grad, x, slope});
    const Value positive = math(x) > 0;
    return std::array{math.result(where(positive, math(grad), math(grad) * math(slope))),
                      math.result(where(positive, 0, math(grad) * math(x)))};
  });

  lower("hardtanh", Strides::Preserve, [](Call& call, Value x, Scalar low, Scalar high) {
    const Math math(Numbers, {x});
    decline_unless_out_is(call, x.dtype());
    return math.result(clamp(math(x), widen(checked_scalar(low, x.dtype())),
                             widen(checked_scalar(high, x.dtype()))));
  });
  lower("hardtanh_backward", Strides::Elementwise,
        [](Value grad, Value x, Scalar low, Scalar high) {
          const Math math(Floats, {grad, x});
          return where((math(x) <= math(low)) | (math(x) >= math(high)), 0, grad);
        });

  lower_unary("hardsigmoid", Floats, [](Value x) { return clamp(x + 3, 0, 6) / 6; });
  lower_binary("hardsigmoid_backward", Floats,
               [](Value grad, Value x) { return where(abs(x) < 3, grad * (1.0 / 6), 0); });
  lower_unary("hardswish", Floats,
              [](Value x) { return x * clamp(mul_add(x, 1.0 / 6, 0.5), 0, 1); });
  lower_binary("hardswish_backward", Floats, [](Value grad, Value x) {
    return where(x <= -3, 0, where(x < 3, grad * (x / 3 + 0.5), grad));
  });

  lower("hardshrink", [](Value x, Scalar width) {
    const Math math(Floats, {x});
    return where(abs(math(x)) <= math(math(width)), 0, x);
  });
  lower("softshrink", [](Value input, Scalar width) {
    const Math math(Floats, {input});
    decline_unless(width >= 0 && width <= max_finite(input.dtype()));
    const Value x = math(input);
    return math.result(where(abs(x) <= math(width), 0, x - copy_sign(math(width), x)));
  });
  lower("hardshrink_backward softshrink_backward", [](Value grad, Value x, Scalar width) {
    const Math math(Floats, {grad, x});
    return where(abs(math(x)) <= math(math(width)), 0, grad);
  });
});

}  // namespace
}  // namespace quickmatch::lowering
