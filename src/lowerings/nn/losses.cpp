// Loss functions and their gradients.
#include "lowerings/arithmetic.h"
#include "lowerings/promotion.h"
#include "lowerings/shapes.h"

namespace quickmatch::lowering {
namespace {

using enum Domain;

// ATen's numbering.
constexpr int64_t kNone = 0;
constexpr int64_t kMean = 1;

Value reduced(Value losses, int64_t reduction) {
  if (reduction == kNone) return losses;
  return reduction == kMean ? mean(losses, all_dims(losses)) : sum(losses, all_dims(losses));
}

// The gradient of each element's loss, from the gradient of the reduced loss.
Value unreduced_grad(Value grad, Value x, int64_t reduction) {
  return reduction == kMean ? grad / x.elements() : grad;
}

// The class of each sample of x, which is [classes] or [batch, classes, ...].
struct Labels {
  Labels(Value x, Value target, Value class_weights, int64_t ignored) : dim(x.rank() == 1 ? 0 : 1) {
    decline_unless(x.rank() > 0 && x.size(dim) > 0);
    decline_unless(target.dtype() == DType::I64 || (target.dtype() == DType::U8 && x.rank() <= 2));
    decline_unless(!class_weights || class_weights.shape() == Dims{x.size(dim)});
    Dims samples = x.shape();
    samples.erase(samples.begin() + dim);
    decline_unless(x.rank() == 1 || target.shape() == samples);
    classes = reshape(convert(target, DType::I64), samples);
    is_counted = not_equal(classes, ignored);
    if (class_weights) weights = gather(widen(class_weights), {classes});
  }

  Value weighted(Value x) const { return where(is_counted, weights ? x * weights : x, 0); }

  int64_t dim;
  Value classes;
  Value is_counted;
  Value weights;  // optional
};

std::array<Value, 2> nll_loss(Value x, Value target, Value weight, int64_t reduction,
                              int64_t ignored) {
  const Math math(Floats, {x, weight});
  const Labels labels(x, target, weight, ignored);
  check(~labels.is_counted | ((labels.classes >= 0) & (labels.classes < x.size(labels.dim))));

  const Dims samples = labels.classes.shape();
  std::vector<Value> indices;
  for (const int64_t dim : all_dims(labels.classes))
    indices.push_back(iota(x.graph(), samples, dim));
  indices.insert(indices.begin() + labels.dim, labels.classes);
  const Value losses = labels.weighted(-math(gather(x, indices)));
  if (reduction == kNone && x.rank() > 1) return {math.result(losses), constant_like(x, 0)};

  const Value total = sum(losses, all_dims(losses));
  const Value total_weight = sum(labels.weighted(constant_like(total, 1)), all_dims(losses));
  return {math.result(reduction == kMean ? total / total_weight : total),
          math.result(total_weight)};
}

Value nll_loss_backward(Value grad, Value x, Value target, Value weight, int64_t reduction,
                        int64_t ignored, Value total_weight) {
  const Math math(Floats, {grad, x, weight, total_weight});
  const Labels labels(x, target, weight, ignored);
  const Value each =
      labels.weighted(reduction == kMean ? -math(grad) / math(total_weight) : -math(grad));
  // 32-bit class numbers fill as many vector lanes as the f32 gradient does.
  const DType class_dtype =
      x.size(labels.dim) <= std::numeric_limits<int32_t>::max() ? DType::I32 : DType::I64;
  const Value is_label = equal(iota(x.graph(), x.shape(), labels.dim, class_dtype),
                               unsqueeze(convert(labels.classes, class_dtype), labels.dim));
  return where(is_label, unsqueeze(math.result(each), labels.dim), 0);
}

const Registrar classification([] {
  lower("nll_loss_forward", nll_loss);
  lower("nll_loss2d_forward",
        [](Value x, Value target, Value weight, int64_t reduction, int64_t ignored) {
          decline_unless(x.rank() == 4);
          return nll_loss(x, target, weight, reduction, ignored);
        });
  lower("nll_loss_backward nll_loss2d_backward", nll_loss_backward);

  lower("binary_cross_entropy", Strides::Preserve,
        [](Value input, Value target, Value weight, int64_t reduction) {
          const Math math(Floats, {input, target, weight});
          decline_unless(input.shape() == target.shape());
          const Value p = math(input);
          const Value y = math(target);
          check((p >= 0) & (p <= 1) & (y >= 0) & (y <= 1));
          Value losses = (y - 1) * maximum(log1p(-p), -100) - y * maximum(log(p), -100);
          if (weight) losses = losses * broadcast_to(math(weight), p.shape());
          return math.result(reduced(losses, reduction));
        });
  lower("binary_cross_entropy_backward", [](Call& call, Value grad, const Tensor& input,
                                            Value target, Value weight, int64_t reduction) {
    const Math math(Floats, {grad, input, target, weight});
    const Value p = math(input);
    const Value slope = (p - math(target)) / maximum((1 - p) * p, double{1e-12F});
    call.lay_out(0, Strides::Preserve, input);
    return math.result(unreduced_grad(math(grad), p, reduction) *
                       (weight ? slope * math(weight) : slope));
  });
});

// Quadratic within `width` of zero, and with a slope of `width` beyond.
Value huber(Value error, Value width) {
  return where(abs(error) < width, 0.5 * square(error), width * (abs(error) - 0.5 * width));
}

const Registrar regression([] {
  lower("mse_loss", [](Call& call, const Tensor& x, const Tensor& target, int64_t reduction) {
    const Math math(call, Floats, {x, target});
    return math.result(reduced(square(math(x) - math(target)), reduction));
  });
  lower("mse_loss_backward", [](Value grad, Value x, Value target, int64_t reduction) {
    const Math math(Floats, {grad, x, target});
    return math.result((math(x) - math(target)) * unreduced_grad(2 * math(grad), x, reduction));
  });

  lower("smooth_l1_loss",
        [](Call& call, const Tensor& x, const Tensor& target, int64_t reduction, Scalar beta) {
          const Math math(call, Floats, {x, target});
          const Value error = abs(math(x) - math(target));
          decline_unless(beta >= 0);
          const Value width = math(beta);
          return math.result(reduced(
              where(error < width, 0.5 * square(error) / width, error - 0.5 * width), reduction));
        });
  lower("smooth_l1_loss_backward",
        [](Value grad, Value x, Value target, int64_t reduction, Scalar beta) {
          const Math math(Floats, {grad, x, target});
          return math.result(clamp((math(x) - math(target)) / math(beta), -1, 1) *
                             unreduced_grad(math(grad), x, reduction));
        });

  lower("huber_loss", Strides::Elementwise,
        [](Value x, Value target, int64_t reduction, Scalar delta) {
          const Math math(Floats, {x, target});
          decline_unless(delta > 0);
          return math.result(reduced(huber(math(x) - math(target), math(delta)), reduction));
        });
  lower("huber_loss_backward",
        [](Value grad, Value x, Value target, int64_t reduction, Scalar delta) {
          const Math math(Floats, {grad, x, target});
          return math.result(clamp(math(x) - math(target), -math(delta), math(delta)) *
                             unreduced_grad(math(grad), x, reduction));
        });
});

}  // namespace
}  // namespace quickmatch::lowering
