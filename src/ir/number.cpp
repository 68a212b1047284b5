#include "ir/number.h"

#include <algorithm>
#include <cmath>
#include <limits>

namespace quickmatch {
namespace {

int unused_bits(DType dtype) { return static_cast<int>(64 - 8 * size_of(dtype)); }

// To a binary format with `digits` significant bits, whose finite values are below 2^max_exponent.
double round_to_format(double value, int digits, int max_exponent) {
  if (!std::isfinite(value)) return value;
  int exponent = 0;
  std::frexp(value, &exponent);
  const int last_place = std::max(exponent, 3 - max_exponent) - digits;
  const double rounded = std::ldexp(std::nearbyint(std::ldexp(value, -last_place)), last_place);
  const bool overflows = std::abs(rounded) >= std::ldexp(1.0, max_exponent);
  return overflows ? std::copysign(std::numeric_limits<double>::infinity(), value) : rounded;
}

}  // namespace

int64_t wrap_to(DType dtype, int64_t value) {
  if (dtype == DType::Bool) return value != 0 ? 1 : 0;
  const int shift = unused_bits(dtype);
  const uint64_t top = static_cast<uint64_t>(value) << shift;
  return is_signed(dtype) ? static_cast<int64_t>(top) >> shift : static_cast<int64_t>(top >> shift);
}

double round_to(DType dtype, double value) {
  if (dtype == DType::F64) return value;
  if (dtype == DType::F16) return round_to_format(value, 11, 16);
  if (dtype == DType::BF16) return round_to_format(value, 8, 128);
  return static_cast<float>(value);
}

int64_t least_integer(DType dtype) {
  return is_signed(dtype) ? std::numeric_limits<int64_t>::min() >> unused_bits(dtype) : 0;
}

int64_t greatest_integer(DType dtype) { return wrap_to(dtype, ~least_integer(dtype)); }

}  // namespace quickmatch
