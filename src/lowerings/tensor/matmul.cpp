// Matrix products, convolutions and distances.
#include <llvm/ADT/STLExtras.h>

#include "lowerings/arithmetic.h"
#include "lowerings/promotion.h"
#include "lowerings/shapes.h"

namespace quickmatch::lowering {
namespace {

using enum Domain;

// Half-precision operands stay narrow, and their product has the type that arithmetic is done in.
// Narrow integers wrap around as they do in eager.
Value product_of(Value a, Value b) {
  const Value product = dot(a, b);
  return is_float(a.dtype()) ? product : convert(product, a.dtype());
}

Value multiply(Call& call, Value a, Value b) {
  const Math math(Numbers, {a, b});
  decline_unless_out_is(call, a.dtype());
  return math.result(product_of(a, b));
}

// Lowers beta * x + alpha * product(a, b). With a beta of zero, not even a NaN in x matters.
void lower_accumulating(std::string_view names, Value (*product)(Value, Value),
                        Strides strides = Strides::Contiguous) {
  lower(names, strides, [=](Call& call, Value x, Value a, Value b, Scalar beta, Scalar alpha) {
    const Math math(Numbers, {x, a, b});
    decline_unless_out_is(call, x.dtype());
    decline_unless(is_float(x.dtype()) || (!is_float(beta.dtype()) && !is_float(alpha.dtype())),
                   "it scales integers by a float");
    Value result = product(a, b);
    const Value addend = broadcast_to(math(x), result.shape());
    if (alpha != 1) result = result * math(alpha);
    if (beta == 1) return math.result(result + addend);
    return math.result(beta == 0 ? result : result + addend * math(beta));
  });
}

const Registrar matrices([] {
  lower("mm bmm", multiply);
  // Each row meets the matrix of its own group, and no other matrix is read.
  lower("_grouped_mm", [](Call& call, Value rows, Value matrices, Value ends) {
    const Math math(Floats, {rows, matrices});
    decline_unless(rows.rank() == 2 && matrices.rank() == 3 && ends, "its groups are not of rows");
    decline_unless_out_is(call, rows.dtype());
    const Value row = iota(rows.graph(), {rows.size(0), ends.size(0)}, 0, DType::I32);
    const Value group = sum(convert(ends <= row, DType::I32), {1});
    const Value product = dot(unsqueeze(rows, 1), gather(matrices, {group}));
    return math.result(reshape(product, {rows.size(0), matrices.size(2)}));
  });
  lower("dot vdot", [](Call& call, Value a, Value b) {
    decline_unless(a.rank() == 1 && a.type() == b.type());
    decline_unless_out_is(call, a.dtype());
    const Math math(Numbers, {a, b});
    return math.result(sum(math(a) * math(b), {0}));
  });
  lower_accumulating("addmm baddbmm", product_of);
  lower_accumulating(
      "addmv", [](Value matrix, Value vector) { return sum(widen(matrix) * widen(vector), {1}); });
  lower_accumulating(
      "addr",
      [](Value column, Value row) {
        decline_unless(column.rank() == 1 && row.rank() == 1);
        return unsqueeze(widen(column), 1) * widen(row);
      },
      Strides::Preserve);
  lower_accumulating("addbmm", [](Value a, Value b) {
    decline_unless(a.rank() == 3 && b.rank() == 3 && a.size(0) == b.size(0));
    return sum(product_of(a, b), {0});
  });
});

ConvSpec conv_spec(Value weight, DimsRef stride, DimsRef padding, DimsRef dilation,
                   int64_t groups) {
  decline_unless(weight.rank() >= 3 && weight.rank() <= 5 && weight.elements() > 0 && groups > 0);
  const size_t rank = weight.rank() - 2;
  return {per_dimension(stride, rank), per_dimension(padding, rank), per_dimension(dilation, rank),
          groups};
}

// With more, a transposed convolution is not the gradient of any convolution.
void decline_large_output_padding(const ConvSpec& spec, DimsRef output_padding) {
  const Dims extra = per_dimension(output_padding, spec.stride.size());
  for (const auto [padding, stride] : llvm::zip(extra, spec.stride)) {
    decline_unless(padding < stride, "its output padding is not less than its stride");
  }
}

Dims transposed_shape(Value x, Value weight, const ConvSpec& spec, DimsRef output_padding) {
  decline_large_output_padding(spec, output_padding);
  const Dims extra = per_dimension(output_padding, spec.stride.size());
  Dims shape{x.size(0), weight.size(1) * spec.groups};
  for (int dim = 0; dim + 2 < x.rank(); ++dim) {
    shape.push_back((x.size(dim + 2) - 1) * spec.stride[dim] - 2 * spec.padding[dim] +
                    spec.dilation[dim] * (weight.size(dim + 2) - 1) + extra[dim] + 1);
    decline_unless(shape.back() > 0);
  }
  return shape;
}

void follow_channels_last(Call& call, int result, const Tensor& x, const Tensor& weight) {
  if (weight.rank() > 3) {
    call.lay_out(result, Strides::MemoryFormat, suggests_channels_last(weight) ? weight : x);
  } else if (suggests_channels_last(weight)) {
    call.lay_out(result, {0, 2, 1});  // eager makes a sequence contiguous, but not its weights
  }
}

// The input's gradient multiplies all taps at every position, so in the margins it multiplies
// zeros. Along a dimension with one output it does not.
bool has_wide_margins(DimsRef input_shape, DimsRef output_shape, const ConvSpec& spec) {
  constexpr double kMaxWaste = 2.5;
  double waste = 1;
  for (size_t dim = 2; dim < input_shape.size(); ++dim) {
    const auto covered = static_cast<double>(output_shape[dim] * spec.stride[dim - 2]);
    if (output_shape[dim] > 1) waste *= static_cast<double>(input_shape[dim]) / covered;
  }
  return waste > kMaxWaste;
}

const Registrar convolutions([] {
  lower("convolution", [](Call& call, const Tensor& x, const Tensor& weight, Value bias,
                          DimsRef stride, DimsRef padding, DimsRef dilation, bool transposed,
                          DimsRef output_padding, int64_t groups) {
    const Math math(Floats, {x, weight, bias});
    const ConvSpec spec = conv_spec(weight, stride, padding, dilation, groups);
    decline_unless(x.rank() == weight.rank() && product(DimsRef(x.shape()).drop_front()) > 0);
    decline_unless(llvm::all_of(output_padding, [](int64_t extra) { return extra >= 0; }));
    Value y = transposed ? conv_input_grad(x, weight,
                                           transposed_shape(x, weight, spec, output_padding), spec)
                         : conv(x, weight, spec);
    call.prefer_cpu_kernel_if(transposed && has_wide_margins(y.shape(), x.shape(), spec));
    if (bias) {
      decline_unless(bias.shape() == Dims{y.size(1)});
      y = y + aligned_at(math(bias), 1, y.rank());
    }
    follow_channels_last(call, 0, x, weight);
    return math.result(y);
  });

  lower("convolution_backward",
        [](Call& call, Value grad, const Tensor& x, const Tensor& weight, Unused /*bias_sizes*/,
           DimsRef stride, DimsRef padding, DimsRef dilation, bool transposed,
           DimsRef output_padding, int64_t groups, DimsRef wanted) {
          const Math math(Floats, {grad, x, weight});
          const ConvSpec spec = conv_spec(weight, stride, padding, dilation, groups);
          decline_unless(grad.rank() == weight.rank());
          if (transposed) decline_large_output_padding(spec, output_padding);
          std::array<Value, 3> grads;
          if (wanted[0] != 0) {
            grads[0] = transposed ? conv(grad, weight, spec)
                                  : conv_input_grad(grad, weight, x.shape(), spec);
            decline_unless(grads[0].shape() == x.shape());
            follow_channels_last(call, 0, x, weight);
          }
          if (wanted[1] != 0) {
            grads[1] = transposed ? conv_weight_grad(x, grad, weight.shape(), spec)
                                  : conv_weight_grad(grad, x, weight.shape(), spec);
            follow_channels_last(call, 1, x, weight);
          }
          if (wanted[2] != 0)
            grads[2] = sum(math(grad), concat_dims({0}, dims_between(2, grad.rank())));
          for (Value& each : grads) each = math.result(each);
          return grads;
        });
});

// [..., rows of a, rows of b, columns]
Value differences(Value a, Value b) {
  decline_unless(a.rank() >= 2 && b.rank() >= 2 && a.shape().back() == b.shape().back());
  decline_unless(!is_half(a.dtype()), "its lowering does not take 16-bit floats");
  return unsqueeze(a, a.rank() - 1) - unsqueeze(b, b.rank() - 2);
}

// The derivative of a p-norm, which came to `distance`, by one of its elements.
Value norm_slope(Value x, Value distance, double p) {
  if (p == 0) return full_like(x, 0);
  if (p == 1) return sign(x);
  if (p == kInfinity) return where(equal(abs(x), distance), sign(x), 0);
  const Value scale = where(equal(distance, 0), 0, p == 2 ? 1 / distance : power(distance, 1 - p));
  return p == 2 ? x * scale : where(equal(x, 0), 0, sign(x) * power(abs(x), p - 1) * scale);
}

const Registrar distances([] {
  lower("_cdist_forward", [](Value a, Value b, double p) {
    const Math math(Floats, {a, b});
    decline_unless(p >= 0);
    const Value apart = differences(a, b);
    return vector_norm(apart, p, {apart.rank() - 1}, false);
  });
  lower("_cdist_backward", [](Value grad, Value a, Value b, double p, Value distance) {
    const Math math(Floats, {grad, a, b, distance});
    const Value apart = differences(a, b);
    const Value slope = norm_slope(apart, unsqueeze(distance, distance.rank()), p);
    return sum(unsqueeze(grad, grad.rank()) * slope, {apart.rank() - 2});
  });
});

}  // namespace
}  // namespace quickmatch::lowering
