// By default, PyTorch records an LSTM on this device as about fifteen calls for each time step.
// Here one matmul projects the inputs of all steps, and a cell is one call, as on CUDA.
#include <ATen/ops/_thnn_fused_lstm_cell.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/dropout.h>
#include <ATen/ops/linear.h>
#include <ATen/ops/lstm_native.h>
#include <ATen/ops/stack.h>

#include <algorithm>

#include "bridge/device/kernel_library.h"
#include "bridge/overrides/plain_tensor.h"
#include "bridge/registration.h"

namespace quickmatch::bridge {
namespace {

using at::Tensor;

// One direction of one layer. `weights` are the input's, the state's, and perhaps their biases.
Tensor run_layer(const Tensor& x, at::TensorList weights, bool backwards, Tensor& hidden,
                 Tensor& cell) {
  const std::optional<Tensor> bias =
      weights.size() > 2 ? std::optional(weights[2].add(weights[3])) : std::nullopt;
  std::vector<Tensor> steps = at::linear(x, weights[0], bias).unbind();
  for (size_t turn = 0; turn < steps.size(); ++turn) {
    Tensor& step = steps[backwards ? steps.size() - 1 - turn : turn];
    std::tie(hidden, cell, std::ignore) =
        at::_thnn_fused_lstm_cell(step, at::linear(hidden, weights[1]), cell);
    step = hidden;
  }
  return at::stack(steps);
}

// LSTMs with projections, mixed types or invalid arguments are left to PyTorch.
bool is_usual(const Tensor& input, at::TensorList state, at::TensorList weights, int64_t runs,
              size_t weights_per_run, bool batch_first) {
  const auto fits = [&](const Tensor& each) {
    return is_plain_float(each) && each.dtype() == input.dtype();
  };
  if (!fits(input) || !std::ranges::all_of(state, fits) || !std::ranges::all_of(weights, fits) ||
      input.dim() != 3 || input.numel() == 0 || state.size() != 2 || state[0].dim() != 3 ||
      runs < 1 || weights.size() != runs * weights_per_run ||
      !c10::impl::tls_is_dispatch_key_excluded(c10::DispatchKey::AutocastXLA)) {
    return false;
  }
  const int64_t width = state[0].size(2);
  const std::array shape = {runs, input.size(batch_first ? 0 : 1), width};
  return state[0].sizes().equals(shape) && state[1].sizes().equals(shape) &&
         std::ranges::all_of(weights, [&](const Tensor& each) {
           return each.dim() > 0 && each.size(0) == 4 * width;
         });
}

std::tuple<Tensor, Tensor, Tensor> lstm(const Tensor& input, at::TensorList state,
                                        at::TensorList weights, bool has_biases, int64_t layers,
                                        double dropout, bool trains, bool is_bidirectional,
                                        bool batch_first) {
  const int64_t directions = is_bidirectional ? 2 : 1;
  const size_t weights_per_run = has_biases ? 4 : 2;
  if (!is_usual(input, state, weights, layers * directions, weights_per_run, batch_first)) {
    return at::native::lstm(input, state, weights, has_biases, layers, dropout, trains,
                            is_bidirectional, batch_first);
  }
  std::vector<Tensor> hidden = state[0].unbind();
  std::vector<Tensor> cells = state[1].unbind();
  Tensor x = batch_first ? input.transpose(0, 1).contiguous() : input;
  for (int64_t first = 0; first < layers * directions; first += directions) {
    if (first > 0 && trains && dropout != 0) x = at::dropout(x, dropout, true);
    std::vector<Tensor> outputs;
    for (int64_t run = first; run < first + directions; ++run) {
      outputs.push_back(run_layer(x, weights.slice(run * weights_per_run, weights_per_run),
                                  run > first, hidden[run], cells[run]));
    }
    x = is_bidirectional ? at::cat(outputs, 2) : outputs[0];
  }
  return {batch_first ? x.transpose(0, 1) : x, at::stack(hidden), at::stack(cells)};
}

}  // namespace

void register_lstm() {
  for (const c10::DispatchKey key : {c10::DispatchKey::AutogradXLA, c10::DispatchKey::XLA}) {
    kernels_for(key).impl("lstm.input", TORCH_FN(lstm));
  }
}

}  // namespace quickmatch::bridge
