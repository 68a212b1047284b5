#include "lowerings/common.h"

#include <cmath>
#include <numeric>

namespace quickmatch::lowering {
namespace {

int category(DType dtype) { return is_float(dtype) ? 2 : is_integer(dtype) ? 1 : 0; }

DType promote(DType a, DType b) {
  if (a > b) std::swap(a, b);
  if (a == DType::U8 && b == DType::I8) return DType::I16;
  if (a == DType::F16 && b == DType::BF16) return DType::F32;
  return b;
}

// Eager does little but move the wider unsigned types, so its kernels decide what they accept.
void decline_wide_unsigned(DType dtype) {
  decline_unless(dtype == DType::Bool || dtype == DType::U8 || is_signed(dtype));
}

DType within(Domain domain, DType dtype) {
  decline_wide_unsigned(dtype);
  decline_unless(domain == Domain::Any || (domain == Domain::Numbers && dtype != DType::Bool) ||
                 (domain == Domain::Integers && is_integer(dtype)) ||
                 (domain == Domain::Bits && !is_float(dtype)) ||
                 ((domain == Domain::Floats || domain == Domain::Reals) && is_float(dtype)));
  return dtype;
}

DType signed_of_same_size(Value x) { return x.dtype() == DType::F64 ? DType::I64 : DType::I32; }
Value bits_of(Value x) { return bitcast(x, {signed_of_same_size(x), x.shape()}); }

// Leading dimensions are indexed by their own positions, which the compiler sees through.
std::vector<Value> with_leading_positions(Value x, int64_t dim, Values indices) {
  Dims shape;
  for (const Value index : indices) shape = broadcast_shapes(shape, index.shape());
  shape = joined(DimsRef(x.shape()).take_front(dim), shape);
  std::vector<Value> all;
  all.reserve(dim + indices.size());
  for (int64_t leading = 0; leading < dim; ++leading)
    all.push_back(iota(x.graph(), shape, leading));
  llvm::append_range(all, indices);
  return all;
}

Value whole_power(Value x, int64_t exponent) {
  if (exponent == 0) return filled_like(x, 1);
  if (exponent == 1) return x;
  const Value even = square(whole_power(x, exponent / 2));
  return exponent % 2 == 0 ? even : even * x;
}

Value constant_power(Value x, double exponent) {
  const double size = std::abs(exponent);
  // Beyond this, the rounding errors of repeated products add up to more than pow's.
  if (!(size <= 8) || std::trunc(2 * size) != 2 * size) return power(x, exponent);
  const auto whole = static_cast<int64_t>(size);
  Value result = size == 0.5 ? sqrt(x) : whole_power(x, whole);
  if (size > 1 && size != std::trunc(size)) {
    result = where(equal(x, -kInfinity), kInfinity, result * sqrt(x));
  }
  return exponent < 0 ? 1 / result : result;
}

}  // namespace

double greatest_finite(DType dtype) {
  switch (dtype) {
    case DType::F16:
      return 0x1.ffcp15;
    case DType::BF16:
      return 0x1.fep127;
    case DType::F32:
      return std::numeric_limits<float>::max();
    default:
      return std::numeric_limits<double>::max();
  }
}

DType result_type(const Call& call, llvm::ArrayRef<Tensor> operands) {
  // Tensors with dimensions, then those without, then numbers. A later tier counts only if it is of
  // a higher category.
  std::array<std::optional<DType>, 3> tiers;
  for (const Tensor& operand : operands) {
    if (!operand) continue;
    decline_wide_unsigned(operand.dtype());
    const DType dtype =
        operand.is_number && is_float(operand.dtype()) ? call.default_dtype : operand.dtype();
    std::optional<DType>& tier = tiers[operand.is_number ? 2 : operand.rank() == 0 ? 1 : 0];
    tier = promote(tier.value_or(dtype), dtype);
  }
  DType result = DType::Bool;
  for (const std::optional<DType> tier : tiers) {
    if (tier && category(*tier) > category(result)) result = *tier;
  }
  return result;
}

Value checked(Scalar number, DType dtype) {
  if (is_float(dtype)) {
    const double limit = greatest_finite(dtype);
    if (dtype != DType::F64 && (is_float(number.dtype()) || dtype == DType::F16)) {
      decline_unless(!(number > limit) || number == kInfinity);
      decline_unless(!(number < -limit) || number == -kInfinity);
    }
  } else if (dtype != DType::Bool && dtype != number.dtype()) {
    const double limit = std::ldexp(1.0, 8 * static_cast<int>(size_of(dtype)) - is_signed(dtype));
    decline_unless(number >= (is_signed(dtype) ? -limit : 0) && number < limit &&
                   !(number > limit - 1));
  }
  return number.as(dtype);
}

Math::Math(const Call& call, Domain domain, llvm::ArrayRef<Tensor> operands)
    : dtype_(result_type(call, operands)) {
  dtype_ =
      within(domain, domain == Domain::Reals && !is_float(dtype_) ? call.default_dtype : dtype_);
}

Math::Math(Domain domain, Values operands) : dtype_(within(domain, operands.front().dtype())) {
  for (const Value operand : operands) decline_unless(!operand || operand.dtype() == dtype_);
}

void lower_unary(std::string_view names, Domain domain, Value (*formula)(Value)) {
  lower(names, Strides::Elementwise, [=](Call& call, const Tensor& x) {
    const Math math(call, domain, {x});
    return math.result(formula(math(x)));
  });
}

void lower_binary(std::string_view names, Domain domain, Value (*formula)(Value, Value)) {
  lower(names, Strides::Elementwise, [=](Call& call, const Tensor& a, const Tensor& b) {
    const Math math(call, domain, {a, b});
    return math.result(formula(math(a), math(b)));
  });
}

int64_t wrap_dim(int64_t dim, int64_t rank) {
  rank = std::max<int64_t>(rank, 1);
  decline_unless(dim >= -rank && dim < rank);
  return dim < 0 ? dim + rank : dim;
}

Dims dims_between(int64_t first, int64_t end) {
  Dims dims(std::max<int64_t>(end - first, 0));
  std::iota(dims.begin(), dims.end(), first);
  return dims;
}

Dims reduced_dims(Value x, const std::optional<Dims>& dims) {
  if (!dims || dims->empty()) return all_dims(x);
  Dims wrapped;
  for (const int64_t dim : *dims) {
    decline_unless(!llvm::is_contained(wrapped, wrap_dim(dim, x.rank())));
    wrapped.push_back(wrap_dim(dim, x.rank()));
  }
  return x.rank() == 0 ? Dims{} : wrapped;
}

int64_t elements_along(Value x, DimsRef dims) {
  int64_t count = 1;
  for (const int64_t dim : dims) count *= x.size(dim);
  return count;
}

Dims with_size(Dims shape, int64_t dim, int64_t size) {
  shape[dim] = size;
  return shape;
}

Dims joined(DimsRef first, DimsRef second) {
  Dims both(first);
  llvm::append_range(both, second);
  return both;
}

Dims one_each(DimsRef values, size_t count) {
  decline_unless(values.size() == 1 || values.size() == count);
  return values.size() == 1 ? Dims(count, values[0]) : Dims(values);
}

Dims spatial_sizes(Value x, size_t rank) {
  const Dims shape = x.shape();
  decline_unless((shape.size() == rank + 1 || shape.size() == rank + 2) &&
                 product(DimsRef(shape).take_back(rank + 1)) > 0);
  return Dims(DimsRef(shape).take_back(rank));
}

bool suggests_channels_last(const Tensor& x) {
  if ((x.rank() != 4 && x.rank() != 5) || x.elements() == 0 || x.strides[1] == 0) return false;
  int64_t covered = x.strides[1] * x.size(1);
  for (int dim = x.rank() - 1; dim >= 2; --dim) {
    if (x.strides[dim] < covered) return false;
    covered = x.strides[dim] * x.size(dim);
  }
  return x.strides[0] >= covered && covered != x.strides[1];
}

Value aligned_at(Value x, int64_t dim, int64_t rank) {
  Dims shape = x.shape();
  decline_unless(dim + x.rank() <= rank);
  shape.resize(rank - dim, 1);
  return reshape(x, shape);
}

Value take(Value x, int64_t dim, Values indices) {
  return gather(x, with_leading_positions(x, dim, indices));
}

Value put(Value x, int64_t dim, Values indices, Value updates, Combiner combiner) {
  return scatter(x, with_leading_positions(x, dim, indices), updates, combiner);
}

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

Value raised_to(Value x, Scalar exponent) {
  if (!is_float(x.dtype())) {
    decline_unless(exponent >= 0);
    checked(exponent, x.dtype());
    return whole_power(x, exponent.integer());
  }
  // These are special in eager too, so they must not depend on what came before.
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

}  // namespace quickmatch::lowering
