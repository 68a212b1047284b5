// Elementwise arithmetic, comparisons and selections on two or more tensors.
#include <numbers>

#include "lowerings/arithmetic.h"
#include "lowerings/promotion.h"

namespace quickmatch::lowering {
namespace {

Value times(Value a, Value b) { return a.dtype() == DType::Bool ? a & b : a * b; }

// a * b + c.
Value times_plus(Value a, Value b, Value c) {
  if (is_float(a.dtype())) return mul_add(a, b, c);
  return a.dtype() == DType::Bool ? (a & b) | c : a * b + c;
}

Value add(Call& call, const Tensor& a, const Tensor& b, Scalar alpha) {
  const Math math(call, Domain::Any, {a, b});
  if (alpha == 1 && math.dtype() != DType::Bool) return math.result(math(a) + math(b));
  return math.result(times_plus(math(b), widen(checked_scalar(alpha, math.dtype())), math(a)));
}

Value subtract(Call& call, const Tensor& a, const Tensor& b, Scalar alpha) {
  const Math math(call, Domain::Numbers, {a, b});
  decline_unless(a.dtype() != DType::Bool && b.dtype() != DType::Bool &&
                 alpha.dtype() != DType::Bool &&
                 (is_float(math.dtype()) || !is_float(alpha.dtype())));
  if (alpha == 1) return math.result(math(a) - math(b));
  return math.result(times_plus(math(b), -widen(checked_scalar(alpha, math.dtype())), math(a)));
}

// As in eager, a factor or divisor of one element is not first rounded to a 16-bit float.
Value factor(const Math& math, Value x) {
  return x.elements() == 1 ? convert(x, math_type(math.dtype())) : math(x);
}

Value divisor(const Math& math, Value dividend, const Tensor& x) {
  if (is_float(math.dtype())) return factor(math, x);
  if (x.scalar && math.dtype() == x.dtype()) {
    decline_unless(*x.scalar != 0);
  } else if (dividend.elements() > 0) {
    check(not_equal(math(x), 0));
  }
  return math(x);
}

// Whether truncated division, whose remainder is `leftover`, rounded up.
Value rounded_up(Value leftover, Value b) {
  return not_equal(leftover, 0) & ((leftover < 0) ^ (b < 0));
}

Value floor_divide(Value a, Value b) {
  const Value leftover = a % b;
  const Value excess = convert(rounded_up(leftover, b), a.dtype());
  if (!is_float(a.dtype())) return a / b - excess;
  // floor(a / b) would be wrong where the quotient rounds up to an integer.
  const Value quotient = (a - leftover) / b - excess;
  const Value whole = where(quotient - floor(quotient) > 0.5, floor(quotient) + 1, floor(quotient));
  return where(equal(b, 0), a / b, where(equal(quotient, 0), copy_sign(quotient, a / b), whole));
}

Value divide(Call& call, const Tensor& a, const Tensor& b, std::optional<std::string_view> mode) {
  const Math math(call, mode ? Domain::Numbers : Domain::Reals, {a, b});
  if (mode == "floor") return math.result(floor_divide(math(a), divisor(math, a, b)));
  const Value quotient = math(a) / divisor(math, a, b);
  if (!mode || !is_float(math.dtype())) return math.result(quotient);
  return math.result(trunc(b.elements() == 1 ? quotient : math(quotient)));
}

Value remainder(Call& call, const Tensor& a, const Tensor& b, bool floored) {
  const Math math(call, Domain::Numbers, {a, b});
  const Value modulus = math(divisor(math, a, b));
  const Value leftover = math(a) % modulus;
  return math.result(floored ? where(rounded_up(leftover, modulus), leftover + modulus, leftover)
                             : leftover);
}

Value integer_power(Value base, Value exponent) {
  const int64_t bits = 8 * size_of(base.dtype());
  Value result = constant_like(base, 1);
  Value squared = base;
  for (int64_t bit = 0; bit < bits; ++bit) {
    result = where(to_bool(shift_right(exponent, bit) & 1), result * squared, result);
    squared = square(squared);
  }
  return where((exponent < 0) & not_equal(abs(base), 1), 0, result);
}

// In three steps, since the power alone may be out of range where the product is not.
Value times_power_of_two(Value x, Value exponent) {
  const Value whole = clamp(exponent, -3000, 3000);
  const Value third = whole / 3;
  return x * power_of_two(third) * power_of_two(third) * power_of_two(whole - 2 * third);
}

Value lerp(Value start, Value end, Value weight) {
  const Value near_start = abs(weight) < 0.5;
  return mul_add(where(near_start, weight, weight - 1), end - start, where(near_start, start, end));
}

Value log_add_exp(Value a, Value b, double log_base) {
  const Value gap = where(equal(a, b), 0, abs(a - b));  // equal infinities have no difference
  return maximum(a, b) + log1p(exp(gap * -log_base)) / log_base;
}

// As in eager, the logarithm of a 16-bit float is rounded to that type.
void lower_times_logarithm(std::string_view name, Value (*logarithm)(Value)) {
  lower(name, [=](Call& call, const Tensor& x, const Tensor& y) {
    const Math math(call, Domain::Reals, {x, y});
    const Value product = math(x) * math(logarithm(math(y)));
    return math.result(where(equal(math(x), 0) & ~is_nan(math(y)), 0, product));
  });
}

Value clamp_between(Call& call, const Tensor& x, const Tensor& low, const Tensor& high) {
  const Math math(call, Domain::Numbers, {x, low, high});
  const auto bound = [&](const Tensor& given) {
    return given.is_number && given.scalar ? widen(checked_scalar(*given.scalar, math.dtype()))
                                           : math(given);
  };
  Value result = math(x);
  if (low) result = maximum(result, bound(low));
  if (high) result = minimum(result, bound(high));
  return math.result(result);
}

const Registrar arithmetic([] {
  using enum Domain;
  lower("add.Tensor", add);
  lower("sub.Tensor", subtract);
  lower("rsub.Tensor", Strides::Elementwise,
        [](Call& call, const Tensor& a, const Tensor& b, Scalar alpha) {
          return subtract(call, b, a, alpha);
        });
  lower("mul.Tensor", [](Call& call, const Tensor& a, const Tensor& b) {
    const Math math(call, Any, {a, b});
    return math.result(times(math(a), factor(math, b)));
  });
  lower("div.Tensor_mode", divide);
  lower("div.Tensor",
        [](Call& call, const Tensor& a, const Tensor& b) { return divide(call, a, b, {}); });
  lower("floor_divide", Strides::Elementwise,
        [](Call& call, const Tensor& a, const Tensor& b) { return divide(call, a, b, "floor"); });
  lower("fmod.Tensor",
        [](Call& call, const Tensor& a, const Tensor& b) { return remainder(call, a, b, false); });
  lower("remainder.Tensor remainder.Scalar_Tensor",
        [](Call& call, const Tensor& a, const Tensor& b) { return remainder(call, a, b, true); });

  lower("addcmul", [](Call& call, const Tensor& x, const Tensor& a, const Tensor& b, Scalar scale) {
    const Math math(call, Numbers, {x, a, b});
    return math.result(times_plus(scale == 1 ? math(a) : math(scale) * math(a), math(b), math(x)));
  });
  lower("addcdiv", [](Call& call, const Tensor& x, const Tensor& a, const Tensor& b, Scalar scale) {
    const Math math(call, Floats, {x, a, b});
    return math.result(math(x) + math(scale) * math(a) / math(b));
  });
  lower("lerp.Scalar", [](Value start, Value end, Scalar weight) {
    const Math math(Floats, {start, end});
    return math.result(lerp(math(start), math(end), math(weight)));
  });
  lower("lerp.Tensor", [](Value start, Value end, Value weight) {
    const Math math(Floats, {start, end});
    return math.result(lerp(math(start), math(end), math(weight)));
  });
});

const Registrar functions([] {
  using enum Domain;
  lower("pow.Tensor_Scalar", [](Call& call, const Tensor& x, const Tensor& exponent) {
    const Math math(call, Numbers, {x, exponent});
    return math.result(power_by_scalar(math(x), std::get<Scalar>(call.arguments[1])));
  });
  lower("pow.Tensor_Tensor pow.Scalar", Strides::Elementwise,
        [](Call& call, const Tensor& x, const Tensor& y) {
          const Math math(call, Numbers, {x, y});
          const Value base = math(x);
          if (is_float(base.dtype())) return math.result(power(base, math(y)));
          call.prefer_cpu_kernel_if(true);  // it stops at the exponent's highest bit
          return math.result(integer_power(base, math(y)));
        });
  lower("ldexp.Tensor", Strides::Elementwise,
        [](Call& call, const Tensor& x, const Tensor& exponent) {
          const Math math(call, Reals, {x, exponent});
          if (is_float(exponent.dtype()) || !is_float(x.dtype())) {
            return math.result(math(x) * math(power(2, math(exponent))));
          }
          return math.result(
              times_power_of_two(convert(x, DType::F64), convert(exponent, DType::I64)));
        });
  lower_binary("atan2", Reals, [](Value y, Value x) { return arctan2(y, x); });
  lower_binary("copysign.Tensor", Reals, copy_sign);
  lower_binary("hypot", Floats, [](Value a, Value b) {
    const Value longer = maximum(abs(a), abs(b));
    const Value ratio = where(equal(longer, 0), 0, minimum(abs(a), abs(b)) / longer);
    return where(equal(abs(a), kInfinity) | equal(abs(b), kInfinity), kInfinity,
                 longer * sqrt(mul_add(ratio, ratio, 1)));
  });
  lower_binary("logaddexp", Floats, [](Value a, Value b) { return log_add_exp(a, b, 1); });
  lower_binary("logaddexp2", Floats,
               [](Value a, Value b) { return log_add_exp(a, b, std::numbers::ln2); });
  lower_times_logarithm("xlogy.Tensor", log);
  lower_times_logarithm("special_xlog1py", log1p);
  lower_binary("heaviside", Any, [](Value x, Value at_zero) {
    return where(equal(x, 0), at_zero, convert(x > 0, x.dtype()));
  });
});

// As lower_binary. But a number that masks or shifts bytes is compiled in while it stays the same,
// so that the compiler knows the range of what is unpacked from quantized weights.
void lower_bit_field(std::string_view names, Domain domain, Value (*formula)(Value, Value)) {
  lower(names, Strides::Elementwise, [=](Call& call, const Tensor& a, const Tensor& b) {
    const Math math(call, domain, {a, b});
    const std::optional<double> steady =
        is_byte(math.dtype()) && b.scalar ? b.scalar->if_steady() : std::nullopt;
    const bool is_known = steady && std::abs(*steady) < 256;
    return formula(math(a), is_known ? constant(call.graph, math.dtype(), *steady) : math(b));
  });
}

const Registrar logic([] {
  using enum Domain;
  lower_binary("eq.Tensor eq.Scalar", Any, [](Value a, Value b) { return equal(a, b); });
  lower_binary("ne.Tensor ne.Scalar", Any, [](Value a, Value b) { return not_equal(a, b); });
  lower_binary("lt.Tensor lt.Scalar", Any, [](Value a, Value b) { return a < b; });
  lower_binary("le.Tensor le.Scalar", Any, [](Value a, Value b) { return a <= b; });
  lower_binary("gt.Tensor gt.Scalar", Any, [](Value a, Value b) { return a > b; });
  lower_binary("ge.Tensor ge.Scalar", Any, [](Value a, Value b) { return a >= b; });

  lower_binary("logical_and", Any, [](Value a, Value b) { return to_bool(a) & to_bool(b); });
  lower_binary("logical_or", Any, [](Value a, Value b) { return to_bool(a) | to_bool(b); });
  lower_binary("logical_xor", Any, [](Value a, Value b) { return to_bool(a) ^ to_bool(b); });
  lower_bit_field("bitwise_and.Tensor", Bits, [](Value a, Value b) { return a & b; });
  lower_binary("bitwise_or.Tensor", Bits, [](Value a, Value b) { return a | b; });
  lower_binary("bitwise_xor.Tensor", Bits, [](Value a, Value b) { return a ^ b; });
  lower_binary("bitwise_left_shift.Tensor __lshift__.Tensor __lshift__.Scalar", Integers,
               [](Value x, Value count) { return shift_left(x, count); });
  lower_bit_field("bitwise_right_shift.Tensor __rshift__.Tensor __rshift__.Scalar", Integers,
                  [](Value x, Value count) { return shift_right(x, count); });
});

const Registrar selections([] {
  using enum Domain;
  lower_binary("maximum clamp_min.Tensor", Any, [](Value a, Value b) { return maximum(a, b); });
  lower_binary("minimum clamp_max.Tensor", Any, [](Value a, Value b) { return minimum(a, b); });
  lower_binary("fmax", Any, [](Value a, Value b) { return where((a > b) | is_nan(b), a, b); });
  lower_binary("fmin", Any, [](Value a, Value b) { return where((a < b) | is_nan(b), a, b); });
  lower("clamp clamp.Tensor", clamp_between);
  lower("clamp_min", [](Call& call, const Tensor& x, const Tensor& low) {
    return clamp_between(call, x, low, {});
  });
  lower("clamp_max", [](Call& call, const Tensor& x, const Tensor& high) {
    return clamp_between(call, x, {}, high);
  });

  lower("where.self", Strides::Elementwise,
        [](Call& call, Value test, const Tensor& a, const Tensor& b) {
          decline_unless(test.dtype() == DType::Bool, "its condition is not bool");
          const DType dtype = result_type(call, {a, b});
          decline_unless_out_is(call, dtype);
          return where(test, convert(a, dtype), convert(b, dtype));
        });
  lower("masked_fill_.Scalar masked_fill_.Tensor", [](Value x, Value mask, const Tensor& fill) {
    decline_unless(fill.rank() == 0);
    return where(broadcast_to(mask, x.shape()),
                 fill.scalar ? checked_scalar(*fill.scalar, x.dtype()) : convert(fill, x.dtype()),
                 x);
  });
});

}  // namespace
}  // namespace quickmatch::lowering
