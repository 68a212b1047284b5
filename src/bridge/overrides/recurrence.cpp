#include "bridge/overrides/recurrence.h"

#include <ATen/OpMathType.h>
#include <ATen/ops/_thnn_fused_gru_cell.h>
#include <ATen/ops/_thnn_fused_lstm_cell.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/linear.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/where.h>
#include <ATen/ops/zeros.h>
#include <c10/core/impl/TorchDispatchModeTLS.h>
#include <torch/csrc/autograd/autograd.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/csrc/autograd/functions/utils.h>

#include "bridge/dispatch/record_call.h"
#include "bridge/overrides/plain_tensor.h"
#include "lazy/scheduler.h"

namespace quickmatch::bridge {
namespace {

using at::Tensor;
using torch::autograd::AutogradContext;
using torch::autograd::variable_list;
using MaybeTensor = std::optional<Tensor>;

constexpr int64_t kStepsPerCall = 16;

const char* name_of(Cell cell) {
  return std::array{"lstm", "gru", "tanh", "relu"}[static_cast<size_t>(cell)];
}

const Operator& own_operator(const char* name) {
  return operator_for(c10::Dispatcher::singleton().findSchemaOrThrow(name, ""));
}

// Calls visit(index, part_of) for each run of steps. part_of(x) is that run's part of x.
template <typename Visit>
void for_each_run(int64_t steps, bool last_first, Visit visit) {
  const int64_t count = (steps + kStepsPerCall - 1) / kStepsPerCall;
  for (int64_t turn = 0; turn < count; ++turn) {
    const int64_t index = last_first ? count - 1 - turn : turn;
    if (count > 1) lazy::add_optimization_barrier();
    visit(index, [&](const Tensor& x) {
      return x.defined() ? x.slice(0, index * kStepsPerCall, (index + 1) * kStepsPerCall) : x;
    });
  }
  if (count > 1) lazy::add_optimization_barrier();
}

Tensor run_step_by_step(const Recurrence& layer, const Tensor& projected, RecurrentState& state) {
  std::vector<Tensor> steps = projected.unbind();
  for (int64_t turn = 0; turn < std::ssize(steps); ++turn) {
    const int64_t time = layer.is_reversed ? std::ssize(steps) - 1 - turn : turn;
    const RecurrentState next = layer.step(steps[time], state);
    const auto update = [&](Tensor& old, const Tensor& now) {
      old = layer.active.defined() && now.defined() ? at::where(layer.active[time], now, old) : now;
    };
    update(state.hidden, next.hidden);
    update(state.cell, next.cell);
    steps[time] = state.hidden;
  }
  return at::stack(steps);
}

// Its inputs and its saved tensors begin in this order. The cell state and the bias may be absent.
enum Input : uint8_t { kProjected, kHidden, kCell, kWeight, kBias, kInputs };

struct Loop : torch::autograd::Function<Loop> {
  static variable_list forward(AutogradContext* context, const Tensor& projected,
                               const Tensor& hidden, const MaybeTensor& cell, const Tensor& weight,
                               const MaybeTensor& bias, const Recurrence& layer, bool trains) {
    static const Operator& op = own_operator("quickmatch::_recurrent_steps");
    RecurrentState state{hidden, cell.value_or(Tensor())};
    variable_list saved = {projected,   hidden, state.cell, weight, bias.value_or(Tensor()),
                           layer.active};
    const size_t first_kept = saved.size();
    std::vector<Tensor> outputs((projected.size(0) + kStepsPerCall - 1) / kStepsPerCall);
    saved.resize(first_kept + outputs.size());
    for_each_run(projected.size(0), layer.is_reversed, [&](int64_t index, const auto& part_of) {
      const Results results =
          record_unboxed(op, name_of(layer.cell), part_of(projected), state.hidden, state.cell,
                         weight, layer.bias, part_of(layer.active), layer.is_reversed);
      outputs[index] = results[0].toTensor();
      if (trains) saved[first_kept + index] = results[1].toTensor();
      state = {results[2].toTensor(), results[3].toTensor()};
    });
    context->set_materialize_grads(false);
    context->save_for_backward(std::move(saved));
    context->saved_data["cell"] = static_cast<int64_t>(layer.cell);
    context->saved_data["is_reversed"] = layer.is_reversed;
    variable_list results = {at::cat(outputs), state.hidden};
    if (cell) results.push_back(state.cell);
    return results;
  }

  static variable_list backward(AutogradContext* context, variable_list grads) {
    const variable_list saved = context->get_saved_variables();
    const Recurrence layer{static_cast<Cell>(context->saved_data["cell"].toInt()), saved[kWeight],
                           saved[kBias], saved[kInputs],
                           context->saved_data["is_reversed"].toBool()};
    grads.resize(3);
    const bool is_plain = !c10::GradMode::is_enabled() && has_no_modes() &&
                          std::ranges::all_of(grads, [](const Tensor& grad) {
                            return !grad.defined() || is_plain_float(grad);
                          });
    variable_list results =
        is_plain ? by_runs(layer, saved, grads) : by_autograd(layer, saved, grads);
    results.resize(kInputs + 2);
    return results;
  }

  static variable_list by_runs(const Recurrence& layer, const variable_list& saved,
                               const variable_list& grads) {
    static const Operator& op = own_operator("quickmatch::_recurrent_steps_backward");
    const at::ScalarType type = layer.weight.scalar_type();
    const auto wide = [&](const Tensor& grad, const Tensor& like) {
      if (grad.defined()) return grad.to(at::toOpMathType(type)).contiguous();
      return like.defined() ? at::zeros(like.sizes(), like.options().dtype(at::toOpMathType(type)))
                            : like;
    };
    const auto total_for = [&](const Tensor& x) {
      return x.defined() && x.requires_grad() ? wide({}, x) : Tensor();
    };
    variable_list results = {Tensor(), wide(grads[1], saved[kHidden]), wide(grads[2], saved[kCell]),
                             total_for(layer.weight), total_for(layer.bias)};
    const Tensor output_grads = grads[0].defined() ? grads[0].contiguous() : grads[0];
    const at::TensorList kept = at::TensorList(saved).slice(kInputs + 1);
    std::vector<Tensor> parts(kept.size());
    for_each_run(
        saved[kProjected].size(0), !layer.is_reversed, [&](int64_t index, const auto& part_of) {
          const Results next =
              record_unboxed(op, name_of(layer.cell), kept[index], part_of(output_grads),
                             results[kHidden], results[kCell], layer.weight, results[kWeight],
                             results[kBias], part_of(layer.active), layer.is_reversed);
          for (size_t each = 0; each < kInputs; ++each) results[each] = next[each].toTensor();
          parts[index] = results[kProjected];
        });
    results[kProjected] = at::cat(parts);
    for (Tensor& each : results) each = each.defined() ? each.to(type) : each;
    return results;
  }

  // For higher derivatives and for transforms, the layer runs again, and autograd goes through
  // that.
  static variable_list by_autograd(const Recurrence& original, const variable_list& saved,
                                   const variable_list& grads) {
    const bool creates_graph = c10::GradMode::is_enabled();
    const c10::AutoGradMode with_gradients(true);
    // Aliases keep the gradient of one input from counting the paths through another.
    variable_list inputs(saved.begin(), saved.begin() + kInputs);
    variable_list wanted;
    for (Tensor& each : inputs) {
      if (each.defined() && each.requires_grad()) wanted.push_back(each = each.alias());
    }
    Recurrence layer = original;
    layer.weight = inputs[kWeight];
    layer.bias = inputs[kBias];
    RecurrentState state{inputs[kHidden], inputs[kCell]};
    const Tensor all = run_step_by_step(layer, inputs[kProjected], state);
    variable_list outputs;
    variable_list slopes;
    for (size_t index = 0; const Tensor& output : {all, state.hidden, state.cell}) {
      if (!grads[index++].defined()) continue;
      outputs.push_back(output);
      slopes.push_back(grads[index - 1]);
    }
    variable_list results(kInputs);
    if (outputs.empty()) return results;
    const variable_list found =
        torch::autograd::grad(outputs, wanted, slopes, creates_graph, creates_graph, true);
    for (size_t index = 0, next = 0; index < kInputs; ++index) {
      if (inputs[index].defined() && inputs[index].requires_grad()) results[index] = found[next++];
    }
    return results;
  }

  // A mode would not see our own operators, which skip the dispatcher.
  static bool has_no_modes() { return c10::impl::TorchDispatchModeTLS::stack_len() == 0; }
};

}  // namespace

RecurrentState Recurrence::step(const Tensor& projected, const RecurrentState& state) const {
  const Tensor from_hidden = at::linear(state.hidden, weight, bias);
  if (cell == Cell::Gru)
    return {std::get<0>(at::_thnn_fused_gru_cell(projected, from_hidden, state.hidden))};
  if (cell == Cell::Lstm) {
    auto [hidden, next, workspace] = at::_thnn_fused_lstm_cell(projected, from_hidden, state.cell);
    return {std::move(hidden), std::move(next)};
  }
  const Tensor sums = projected.add(from_hidden);
  return {cell == Cell::Tanh ? sums.tanh() : sums.relu()};
}

Tensor Recurrence::run(const Tensor& projected, RecurrentState& state) const {
  const bool is_transformed =
      c10::impl::tls_is_dispatch_key_included(c10::DispatchKey::FuncTorchDynamicLayerFrontMode);
  if (is_transformed || !Loop::has_no_modes()) return run_step_by_step(*this, projected, state);
  const auto maybe = [](const Tensor& x) { return x.defined() ? MaybeTensor(x) : std::nullopt; };
  const bool trains =
      torch::autograd::compute_requires_grad(projected, state.hidden, state.cell, weight, bias);
  variable_list results =
      Loop::apply(projected, state.hidden, maybe(state.cell), weight, maybe(bias), *this, trains);
  results.resize(3);
  state = {results[1], results[2]};
  return results[0];
}

}  // namespace quickmatch::bridge
