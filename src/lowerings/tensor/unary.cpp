// Elementwise functions of one tensor.
#include <cmath>
#include <numbers>

#include "lowerings/arithmetic.h"
#include "lowerings/promotion.h"

namespace quickmatch::lowering {
namespace {

using std::numbers::ln2;

// From here on, x * x + 1 is x * x in either precision.
constexpr double kHuge = 0x1p28;

// Exact at the powers of `base`, which programs round to count digits.
Value logarithm(Value x, double base) {
  const Value result = log(convert(x, DType::F64)) * (1 / std::log(base));
  if (x.dtype() != DType::F64) return convert(result, x.dtype());
  return where(abs(result - round(result)) <= abs(result) * 0x1p-52, round(result), result);
}

// The power of two is applied in two halves, so that it overflows and becomes denormal as it
// should.
Value wide_exp2(Value x) {
  const Value bounded = clamp(x, -1100, 1100);
  const Value whole = convert(round(where(is_nan(x), 0, bounded)), DType::I32);
  const Value half = shift_right(whole, 1);
  return exp((bounded - convert(whole, DType::F64)) * ln2) * power_of_two(half) *
         power_of_two(whole - half);
}

// exp(x) / 2, where exp(x) alone might overflow.
Value half_exp(Value x) {
  const Value root = exp(0.5 * x);
  return 0.5 * root * root;
}

Value sqrt_one_minus_square(Value x) { return sqrt((1 - x) * (1 + x)); }

template <Op kRounding>
Value rounded(Value x) {
  return is_float(x.dtype()) ? pointwise(kRounding, {x}) : x;
}

Value is_infinity(Value x, double infinity) {
  return is_float(x.dtype()) ? equal(x, infinity) : full_like(to_bool(x), 0);
}

const Registrar exponentials([] {
  using enum Domain;
  lower_unary("sqrt", Reals, sqrt);
  lower_unary("rsqrt", Reals, [](Value x) { return 1 / sqrt(x); });
  lower_unary("reciprocal", Reals, [](Value x) { return 1 / x; });
  lower_unary("exp", Reals, exp);
  lower_unary("exp2", Reals, [](Value x) {
    if (x.dtype() == DType::F64) return wide_exp2(x);
    return convert(exp(convert(x, DType::F64) * ln2), x.dtype());
  });
  lower_unary("expm1", Reals, expm1);
  lower_unary("log", Reals, log);
  lower_unary("log1p", Reals, log1p);
  lower_unary("log2", Reals, [](Value x) { return logarithm(x, 2); });
  lower_unary("log10", Reals, [](Value x) { return logarithm(x, 10); });
  lower_unary("erf", Reals, erf);
  lower_unary("special_entr", Reals,
              [](Value x) { return where(x < 0, -kInfinity, where(equal(x, 0), 0, -x * log(x))); });
});

const Registrar trigonometry([] {
  using enum Domain;
  lower_unary("sin", Reals, sin);
  lower_unary("cos", Reals, cos);
  lower_unary("tan", Reals, tan);
  lower_unary("asin", Reals, [](Value x) { return arctan2(x, sqrt_one_minus_square(x)); });
  lower_unary("acos", Reals, [](Value x) { return arctan2(sqrt_one_minus_square(x), x); });
  lower_unary("atan", Reals, [](Value x) { return arctan2(x, 1); });
  lower_unary("sinc", Reals, [](Value x) {
    const Value angle = x * std::numbers::pi;
    return where(equal(x, 0), 1, sin(angle) / angle);
  });

  lower_unary("tanh", Reals, tanh);
  lower_unary("sinh", Reals, [](Value x) {
    const Value exponential = expm1(abs(x));
    return copy_sign(
        where(abs(x) > 80, half_exp(abs(x)), 0.5 * (exponential + exponential / (exponential + 1))),
        x);
  });
  lower_unary("cosh", Reals, [](Value x) {
    const Value exponential = exp(abs(x));
    return where(abs(x) > 80, half_exp(abs(x)), 0.5 * exponential + 0.5 / exponential);
  });
  lower_unary("asinh", Reals, [](Value x) {
    const Value magnitude = abs(x);
    const Value excess = magnitude + square(x) / (1 + sqrt(1 + square(x)));
    return copy_sign(where(magnitude > kHuge, log(magnitude) + ln2, log1p(excess)), x);
  });
  lower_unary("acosh", Reals, [](Value x) {
    const Value excess = x - 1 + sqrt(x - 1) * sqrt(x + 1);
    return where(x > kHuge, log(x) + ln2, log1p(excess));
  });
  lower_unary("atanh", Reals,
              [](Value x) { return copy_sign(0.5 * log1p(2 * abs(x) / (1 - abs(x))), x); });
});

const Registrar signs_and_rounding([] {
  using enum Domain;
  lower_unary("neg", Numbers, [](Value x) { return -x; });
  lower("abs", Strides::Elementwise, [](Call& call, Value x) {
    decline_unless_out_is(call, x.dtype());
    const Math math(Numbers, {x});
    return math.result(abs(math(x)));
  });
  lower_unary("sign sgn", Any, sign);
  lower_unary("signbit", Any, sign_bit);
  lower_unary("bitwise_not", Bits, [](Value x) { return ~x; });
  lower_unary("logical_not", Any, [](Value x) { return ~to_bool(x); });

  lower_unary("floor", Numbers, rounded<Op::Floor>);
  lower_unary("ceil", Numbers, rounded<Op::Ceil>);
  lower_unary("round", Numbers, rounded<Op::Round>);
  lower_unary("trunc", Numbers, rounded<Op::Trunc>);
  lower_unary("frac", Floats, [](Value x) { return x - trunc(x); });
  lower("round.decimals", [](Value x, int64_t decimals) {
    const Math math(Floats, {x});
    const double scale = std::pow(10.0, std::abs(decimals));
    return math.result(decimals < 0 ? round(math(x) / scale) * scale
                                    : round(math(x) * scale) / scale);
  });
});

const Registrar non_finite([] {
  using enum Domain;
  lower_unary("isnan", Any, is_nan);
  lower_unary("isposinf", Any, [](Value x) { return is_infinity(x, kInfinity); });
  lower_unary("isneginf", Any, [](Value x) { return is_infinity(x, -kInfinity); });

  using Replacement = std::optional<Scalar>;
  lower("nan_to_num", Strides::Preserve,
        [](Call& call, Value x, Replacement nan, Replacement highest, Replacement lowest) {
          decline_unless_out_is(call, x.dtype());
          if (!is_float(x.dtype())) return x;
          const auto chosen = [&](Replacement given, double otherwise) {
            return given ? given->as(x.dtype()) : constant_like(x, otherwise);
          };
          const double limit = max_finite(x.dtype());
          Value result = where(is_nan(widen(x)), chosen(nan, 0), x);
          result = where(equal(widen(x), kInfinity), chosen(highest, limit), result);
          return where(equal(widen(x), -kInfinity), chosen(lowest, -limit), result);
        });
});

}  // namespace
}  // namespace quickmatch::lowering
