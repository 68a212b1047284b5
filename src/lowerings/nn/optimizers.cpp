// The optimizers' `fused=True` steps. Their other forms are made of ordinary operations.
#include "lowerings/common.h"

namespace quickmatch::lowering {
namespace {

using Tensors = std::vector<Tensor>;

// A hyperparameter, which may be a number or a tensor of one element.
Value exact(Value setting) { return convert(reshape(setting, {}), DType::F64); }

// One parameter's step, as a gradient scaler would have it: unscaled, and skipped on overflow.
class Step {
 public:
  Step(Call& call, const Tensor& parameter, const Tensor& grad, bool maximize, Value grad_scale,
       Value found_infinity)
      : call_(call), math_(Domain::Floats, {parameter, grad}), grad_(math_(grad)) {
    if (found_infinity) skipped_ = equal(exact(found_infinity), 1);
    if (grad_scale) {
      grad_ = grad_ / rounded(exact(grad_scale));
      write(grad, grad_);
    }
    if (maximize) grad_ = -grad_;
  }

  Value grad() const { return grad_; }
  Value rounded(Value setting) const { return convert(setting, math_type(math_.dtype())); }
  Value read(const Tensor& state) const {
    decline_unless(state.type() == Type{math_.dtype(), grad_.shape()});
    return math_(state);
  }
  void write(const Tensor& state, Value value) const {
    call_.write(state,
                skipped_ ? where(skipped_, state, math_.result(value)) : math_.result(value));
  }

 private:
  Call& call_;
  Math math_;
  Value grad_;
  Value skipped_;
};

void decline_unless_parallel(std::initializer_list<const Tensors*> lists) {
  for (const Tensors* list : lists) decline_unless(list->size() == (*lists.begin())->size());
}

void lower_adam(std::string_view names, bool decoupled) {
  lower(names, [=](Call& call, const Tensors& parameters, const Tensors& grads,
                   const Tensors& means, const Tensors& squares, const Tensors& peaks,
                   const Tensors& counts, Value rate, Value beta1, Value beta2, Scalar decay,
                   Value eps, bool amsgrad, bool maximize, Value grad_scale, Value found_infinity) {
    decline_unless_parallel(
        {&parameters, &grads, &means, &squares, &counts, amsgrad ? &peaks : &means});
    const bool decays = decay != 0;
    for (const auto [index, parameter] : llvm::enumerate(parameters)) {
      const Step step(call, parameter, grads[index], maximize, grad_scale, found_infinity);
      Value weight = step.read(parameter);
      Value grad = step.grad();
      if (decays && decoupled)
        weight = weight * step.rounded(1 - exact(rate) * decay.as(DType::F64));
      if (decays && !decoupled) grad = mul_add(weight, decay.as(weight.dtype()), grad);

      const Value old_mean = step.read(means[index]);
      const Value new_mean = mul_add(step.rounded(1 - beta1), grad - old_mean, old_mean);
      Value spread = mul_add(step.rounded(1 - beta2) * grad, grad,
                             step.read(squares[index]) * step.rounded(beta2));
      step.write(means[index], new_mean);
      step.write(squares[index], spread);
      if (amsgrad) {
        spread = maximum(spread, step.read(peaks[index]));
        step.write(peaks[index], spread);
      }

      const Value count = exact(counts[index]);
      const Value size = step.rounded(exact(rate) / (1 - power(beta1, count)));
      const Value unbias = step.rounded(1 / sqrt(1 - power(beta2, count)));
      step.write(parameter,
                 weight - size * new_mean / mul_add(sqrt(spread), unbias, step.rounded(eps)));
    }
  });
}

const Registrar optimizers([] {
  lower_adam("_fused_adam_ _fused_adam_.tensor_lr", false);
  lower_adam("_fused_adamw_ _fused_adamw_.tensor_lr", true);

  lower("_fused_sgd_ _fused_sgd_.tensor_lr",
        [](Call& call, const Tensors& parameters, const Tensors& grads, const Tensors& velocities,
           Scalar decay, Value momentum, Value rate, Value dampening, bool nesterov, bool maximize,
           bool is_first_step, Value grad_scale, Value found_infinity) {
          decline_unless_parallel({&parameters, &grads, velocities.empty() ? &grads : &velocities});
          const bool decays = decay != 0;
          for (const auto [index, parameter] : llvm::enumerate(parameters)) {
            const Step step(call, parameter, grads[index], maximize, grad_scale, found_infinity);
            const Value weight = step.read(parameter);
            Value grad =
                decays ? mul_add(weight, decay.as(weight.dtype()), step.grad()) : step.grad();
            if (!velocities.empty()) {
              const Value velocity =
                  is_first_step ? grad
                                : mul_add(step.read(velocities[index]), step.rounded(momentum),
                                          grad * step.rounded(1 - dampening));
              step.write(velocities[index], velocity);
              grad = nesterov ? mul_add(velocity, step.rounded(momentum), grad) : velocity;
            }
            step.write(parameter, mul_add(grad, step.rounded(-exact(rate)), weight));
          }
        });

  lower("_fused_adagrad_ _fused_adagrad_.tensor_lr",
        [](Call& call, const Tensors& parameters, const Tensors& grads, const Tensors& totals,
           const Tensors& counts, Value rate, Value rate_decay, Scalar decay, Value eps,
           bool maximize, Value grad_scale, Value found_infinity) {
          decline_unless_parallel({&parameters, &grads, &totals, &counts});
          const bool decays = decay != 0;
          for (const auto [index, parameter] : llvm::enumerate(parameters)) {
            const Step step(call, parameter, grads[index], maximize, grad_scale, found_infinity);
            const Value weight = step.read(parameter);
            const Value grad =
                decays ? mul_add(weight, decay.as(weight.dtype()), step.grad()) : step.grad();
            const Value total = mul_add(grad, grad, step.read(totals[index]));
            const Value size =
                step.rounded(exact(rate) / (1 + (exact(counts[index]) - 1) * rate_decay));
            step.write(totals[index], total);
            step.write(parameter, weight - size * grad / (sqrt(total) + step.rounded(eps)));
          }
        });
});

}  // namespace
}  // namespace quickmatch::lowering
