// Small formulas that several lowerings share.
#pragma once

#include <functional>

#include "lowerings/promotion.h"
#include "lowerings/shapes.h"

namespace quickmatch::lowering {

inline Value constant_like(Value x, Literal number) {
  return constant(x.graph(), x.dtype(), number);
}
inline Value full_like(Value x, Literal number) { return full(x.graph(), x.type(), number); }
inline Value to_bool(Value x) { return convert(x, DType::Bool); }
inline Value square(Value x) { return x * x; }
inline Value sigmoid(Value x) { return 1 / (1 + exp(-x)); }
inline Value clamp(Value x, Operand low, Operand high) { return minimum(maximum(x, low), high); }
inline Value is_nan(Value x) { return not_equal(x, x); }
inline Value mean(Value x, DimsRef dims, bool keep_dims = false) {
  return sum(x, dims, keep_dims) / elements_along(x, dims);
}
// The second pass also measures the error of the first one's mean, and takes it out. So equal
// values have exactly their own mean, and no variance. `average` is the mean that is meant, and
// `spread` broadcasts its result back to the shape of `x`.
struct Moments {
  Moments(Value x, auto average, auto spread) {
    const Value rough = average(x);
    const Value centered = x - spread(rough);
    const Value error = average(centered);
    center = rough + error;
    variance = maximum(average(square(centered)) - square(error), 0);
  }
  // The reduced dimensions are kept.
  Moments(Value x, DimsRef dims)
      : Moments(x, [&](Value y) { return mean(y, dims, true); }, std::identity()) {}

  Value center, variance;
};

Value sign(Value x);  // zero for NaN
Value sign_bit(Value x);
Value copy_sign(Value magnitude, Value sign);
// Keys' cubic convolution kernel with PyTorch's a = -0.75, and its derivative, from 0 to 2.
Value cubic_weight(Value distance);
Value cubic_slope(Value distance);
// On bools, eager's sum is "or" and its product is "and".
Combiner combiner_for(Combiner combiner, DType dtype);
// x to the power `exponent`, by multiplications and a square root if the exponent is small and
// steady.
Value power_by_scalar(Value x, Scalar exponent);
// The p-norm over `dims`.
Value vector_norm(Value x, double p, DimsRef dims, bool keep_dims);

// In f64, for integers from -1022 to 1023.
Value power_of_two(Value exponent);

}  // namespace quickmatch::lowering
