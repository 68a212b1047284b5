// What lowerings share: eager's rules for element types and dimensions, and small composites.
#pragma once

#include <llvm/ADT/STLExtras.h>

#include <limits>

#include "lowerings/lowering.h"

namespace quickmatch::lowering {

inline constexpr double kInfinity = std::numeric_limits<double>::infinity();
inline constexpr double kNaN = std::numeric_limits<double>::quiet_NaN();

// Element types.

// The type that arithmetic on `dtype` is done in.
constexpr DType math_type(DType dtype) { return is_half(dtype) ? DType::F32 : dtype; }
inline Value widen(Value x) { return x ? convert(x, math_type(x.dtype())) : x; }
double greatest_finite(DType dtype);

// torch.result_type of the operands that are present.
DType result_type(const Call& call, llvm::ArrayRef<Tensor> operands);

// The scalar as a `dtype`. Declines where eager reports an overflow.
Value checked(Scalar number, DType dtype);

// The element types that an operation takes.
enum class Domain : uint8_t {
  Any,
  Numbers,  // all but bool
  Floats,
  Reals,  // any, but bools and integers become the default float type
  Integers,
  Bits,  // bool and integers
};

// Takes an operation's operands to the type that it computes in, and its result back.
class Math {
 public:
  // For operands that promote to a common type.
  Math(const Call& call, Domain domain, llvm::ArrayRef<Tensor> operands);
  // For operands that must have one type already. Those that are absent are skipped.
  Math(Domain domain, Values operands);

  DType dtype() const { return dtype_; }
  Value operator()(Value x) const { return x ? widen(convert(x, dtype_)) : x; }
  Value operator()(Scalar number) const { return checked(number, math_type(dtype_)); }
  // Rounds a float result. Any other stays as it is.
  Value result(Value x) const { return x && is_float(x.dtype()) ? convert(x, dtype_) : x; }

 private:
  DType dtype_;
};

// Lower an operation whose first one or two arguments promote, and are all that matters.
void lower_unary(std::string_view names, Domain domain, Value (*formula)(Value));
void lower_binary(std::string_view names, Domain domain, Value (*formula)(Value, Value));

// Dimensions.

// Counts a negative `dim` from the end. Rank 0 accepts what rank 1 does.
int64_t wrap_dim(int64_t dim, int64_t rank);
Dims dims_between(int64_t first, int64_t end);
inline Dims all_dims(Value x) { return dims_between(0, x.rank()); }
// The dimensions that a reduction names, where naming none means all.
Dims reduced_dims(Value x, const std::optional<Dims>& dims);
int64_t elements_along(Value x, DimsRef dims);
Dims with_size(Dims shape, int64_t dim, int64_t size);
Dims joined(DimsRef first, DimsRef second);
// One entry for each of `count` dimensions, from a list that may give one for all.
Dims one_each(DimsRef values, size_t count);
// The last `rank` sizes of an input that has channels, and perhaps a batch, before them.
Dims spatial_sizes(Value x, size_t rank);
bool suggests_channels_last(const Tensor& x);

// Movement.

inline Value flattened(Value x) { return reshape(x, {x.elements()}); }
inline Value at_least_1d(Value x) { return x.rank() == 0 ? flattened(x) : x; }
// Appends unit dimensions, so that x broadcasts from dimension `dim` of a value of rank `rank`.
Value aligned_at(Value x, int64_t dim, int64_t rank);
// x indexed along consecutive dimensions from `dim`, which the indices' common shape replaces.
Value take(Value x, int64_t dim, Values indices);
// The reverse: x with `updates`, which broadcast to the shape that `take` gives, combined in.
Value put(Value x, int64_t dim, Values indices, Value updates, Combiner combiner);

// Arithmetic.

inline Value like(Value x, Literal number) { return constant(x.graph(), x.dtype(), number); }
inline Value filled_like(Value x, Literal number) { return full(x.graph(), x.type(), number); }
inline Value to_bool(Value x) { return convert(x, DType::Bool); }
inline Value square(Value x) { return x * x; }
inline Value sigmoid(Value x) { return 1 / (1 + exp(-x)); }
inline Value clamp(Value x, Operand low, Operand high) { return minimum(maximum(x, low), high); }
inline Value is_nan(Value x) { return not_equal(x, x); }
inline Value mean(Value x, DimsRef dims, bool keep_dims = false) {
  return sum(x, dims, keep_dims) / elements_along(x, dims);
}
Value sign(Value x);  // zero for NaN
Value sign_bit(Value x);
Value copy_sign(Value magnitude, Value sign);
// Keys' cubic convolution kernel with PyTorch's a = -0.75, and its derivative, from 0 to 2.
Value cubic_weight(Value distance);
Value cubic_slope(Value distance);
// As eager adds and multiplies, which on bools is "or" and "and".
Combiner combiner_for(Combiner combiner, DType dtype);
// x to the power `exponent`, with multiplications and a square root where those do.
Value raised_to(Value x, Scalar exponent);
// The p-norm over `dims`.
Value vector_norm(Value x, double p, DimsRef dims, bool keep_dims);

}  // namespace quickmatch::lowering
