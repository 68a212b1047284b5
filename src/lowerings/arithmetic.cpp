#include "lowerings/arithmetic.h"

#include <cmath>

namespace quickmatch::lowering {
namespace {

DType signed_of_same_size(Value x) { return x.dtype() == DType::F64 ? DType::I64 : DType::I32; }
Value bits_of(Value x) { return bitcast(x, {signed_of_same_size(x), x.shape()}); }

Value power_by_squaring(Value x, int64_t exponent) {
  if (exponent == 0) return full_like(x, 1);
  if (exponent == 1) return x;
  const Value even = square(power_by_squaring(x, exponent / 2));
  return exponent % 2 == 0 ? even : even * x;
}

Value constant_power(Value x, double exponent) {
  const double size = std::abs(exponent);
  // Beyond this, the rounding errors of repeated products add up to more than pow's.
  if (!(size <= 8) || std::trunc(2 * size) != 2 * size) return power(x, exponent);
  const auto whole = static_cast<int64_t>(size);
  Value result = size == 0.5 ? sqrt(x) : power_by_squaring(x, whole);
  if (size > 1 && size != std::trunc(size)) {
    result = where(equal(x, -kInfinity), kInfinity, result * sqrt(x));
  }
  return exponent < 0 ? 1 / result : result;
}

}  // namespace

Value sign(Value x) {
  if (x.dtype() == DType::Bool) return x;
  return convert(x > 0, x.dtype()) - convert(x < 0, x.dtype());
}

Value sign_bit(Value x) { return (is_float(x.dtype()) ? bits_of(x) : x) < 0; }

Value copy_sign(Value magnitude, Value sign) {
  const Value bits = bits_of(abs(magnitude)) | (bits_of(sign) & -kInfinity);
  return bitcast(bits, {magnitude.dtype(), bits.shape()});
}

Value cubic_weight(Value distance) {
  const Value inner = (1.25 * distance - 2.25) * square(distance) + 1;
  const Value outer = ((-0.75 * distance + 3.75) * distance - 6) * distance + 3;
  return where(distance <= 1, inner, outer);
}

Value cubic_slope(Value distance) {
  return where(distance <= 1, (3.75 * distance - 4.5) * distance,
               (-2.25 * distance + 7.5) * distance - 6);
}

Combiner combiner_for(Combiner combiner, DType dtype) {
  if (dtype != DType::Bool) return combiner;
  if (combiner == Combiner::Add) return Combiner::Max;
  return combiner == Combiner::Mul ? Combiner::Min : combiner;
}

Value power_by_scalar(Value x, Scalar exponent) {
  if (!is_float(x.dtype())) {
    decline_unless(exponent >= 0);
    checked_scalar(exponent, x.dtype());
    return power_by_squaring(x, exponent.integer());
  }
  // Eager has special cases for these too, so they hold however often the exponent has changed.
  for (const double usual : {2.0, 3.0, 0.5, -0.5, -1.0, -2.0, 1.0, 0.0}) {
    if (exponent == usual) return constant_power(x, usual);
  }
  if (const std::optional<double> steady = exponent.if_steady()) return constant_power(x, *steady);
  return power(x, exponent.as(x.dtype()));
}

Value vector_norm(Value x, double p, DimsRef dims, bool keep_dims) {
  if (p == 0) return sum(convert(not_equal(x, 0), x.dtype()), dims, keep_dims);
  if (p == 1 || elements_along(x, dims) == 1) return sum(abs(x), dims, keep_dims);
  if (p == 2) return sqrt(sum(square(x), dims, keep_dims));
  if (p == kInfinity) return maximum(reduce(abs(x), Combiner::Max, dims, keep_dims), 0);
  if (p == -kInfinity) return reduce(abs(x), Combiner::Min, dims, keep_dims);
  return constant_power(sum(constant_power(abs(x), p), dims, keep_dims), 1 / p);
}

Value power_of_two(Value exponent) {
  return bitcast(shift_left(convert(exponent, DType::I64) + 1023, 52),
                 {DType::F64, exponent.shape()});
}

}  // namespace quickmatch::lowering
