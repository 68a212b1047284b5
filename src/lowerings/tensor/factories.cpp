// Tensors made from scalars alone: fill, arange, linspace and eye.
#include <cmath>

#include "lowerings/arithmetic.h"
#include "lowerings/promotion.h"

namespace quickmatch::lowering {
namespace {

DType out_type(Call& call) {
  const DType dtype = call.out_dtype().value_or(call.default_dtype);
  decline_unless(dtype == DType::Bool || dtype == DType::U8 || is_signed(dtype),
                 "its result has a wide unsigned type");
  return dtype;
}

// Guards on the length but not on the bounds, so that arange(i, i + n) compiles once for all i.
int64_t range_length(DType dtype, Scalar start, Scalar end, Scalar step) {
  const double span = end.minus(start);
  const double length = std::ceil(span / step.real());
  decline_unless(step != 0 && span * step.real() >= 0 && length < 0x1p53);
  // Eager has rules of its own for fractions, and for integers that a double cannot hold.
  for (const Scalar each : {start, end, step}) {
    decline_unless(
        is_float(dtype) || (each > -0x1p52 && each < 0x1p52 &&
                            (!is_float(each.dtype()) || each.real() == std::trunc(each.real()))),
        "an integer range has a fractional or a huge bound");
  }
  return static_cast<int64_t>(length);
}

const Registrar factories([] {
  lower("zero_", [](Value x) { return full_like(x, 0); });
  lower("fill_.Scalar fill_.Tensor", [](Value x, const Tensor& fill) {
    decline_unless(fill.rank() == 0);
    // Zeros and ones are worth a guard, since passes can simplify what uses them.
    if (fill.scalar && !is_float(fill.dtype())) {
      for (const int usual : {0, 1}) {
        if (fill.is_number && *fill.scalar == usual) return full_like(x, usual);
      }
    }
    return broadcast_to(
        fill.scalar ? checked_scalar(*fill.scalar, x.dtype()) : convert(fill, x.dtype()),
        x.shape());
  });

  lower("arange.start_out", [](Call& call, Scalar start, Scalar end, Scalar step) {
    const DType dtype = out_type(call);
    decline_unless(dtype != DType::Bool);
    const DType exact = is_float(dtype) ? DType::F64 : DType::I64;
    Value values = iota(call.graph, {range_length(dtype, start, end, step)}, 0, exact);
    if (step != 1) values = values * step.as(exact);
    return convert(start == 0 ? values : values + start.as(exact), dtype);
  });

  lower("linspace.out", [](Call& call, Scalar first, Scalar last, int64_t steps) {
    const DType dtype = out_type(call);
    decline_unless(is_float(dtype), "it interpolates integers");
    decline_unless(steps >= 0);
    const Value start = widen(checked_scalar(first, dtype));
    const Value end = widen(checked_scalar(last, dtype));
    if (steps <= 1) return broadcast_to(convert(start, dtype), {steps});
    // Each half counts from its own end, so that both ends are exact.
    const Value step = (end - start) / (steps - 1);
    const Value index = iota(call.graph, {steps}, 0, start.dtype());
    return convert(where(index < steps / 2, mul_add(step, index, start),
                         mul_add(step, index - (steps - 1), end)),
                   dtype);
  });

  const auto eye = [](Call& call, int64_t rows, int64_t columns) {
    decline_unless(rows >= 0 && columns >= 0);
    const Dims shape{rows, columns};
    return convert(equal(iota(call.graph, shape, 0), iota(call.graph, shape, 1)), out_type(call));
  };
  lower("eye.m_out", eye);
  lower("eye.out", [=](Call& call, int64_t size) { return eye(call, size, size); });
});

}  // namespace
}  // namespace quickmatch::lowering
