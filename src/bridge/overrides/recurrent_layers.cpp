// By default, PyTorch records a recurrent layer on this device as about fifteen calls for each time
// step. Here one matmul projects the inputs of all steps, and a Recurrence does the rest.
#include <ATen/ops/cat.h>
#include <ATen/ops/dropout.h>
#include <ATen/ops/gru_cell_native.h>
#include <ATen/ops/gru_native.h>
#include <ATen/ops/linear.h>
#include <ATen/ops/lstm_cell_native.h>
#include <ATen/ops/lstm_native.h>
#include <ATen/ops/rnn_relu_native.h>
#include <ATen/ops/rnn_tanh_native.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/tensor.h>

#include <algorithm>
#include <numeric>

#include "bridge/device/kernel_library.h"
#include "bridge/overrides/plain_tensor.h"
#include "bridge/overrides/recurrence.h"
#include "bridge/registration.h"

namespace quickmatch::bridge {
namespace {

using at::Tensor;
using at::TensorList;

// Of one direction of one layer: the input's, the state's, and perhaps their biases.
struct Weights {
  TensorList all;

  // Only a GRU tells the two biases apart.
  Tensor project(Cell cell, const Tensor& x) const {
    if (all.size() == 2) return at::linear(x, all[0]);
    return at::linear(x, all[0], cell == Cell::Gru ? all[2] : all[2].add(all[3]));
  }
  Recurrence recurrence(Cell cell) const {
    return {cell, all[1], all.size() > 2 && cell == Cell::Gru ? all[3] : Tensor()};
  }
};

// Layers with projections, mixed types or invalid arguments are left to PyTorch.
bool is_usual(Cell cell, const Tensor& input, TensorList state, at::IntArrayRef state_shape,
              TensorList weights, size_t weights_per_run) {
  const auto fits = [&](const Tensor& each) {
    return is_plain_float(each) && each.dtype() == input.dtype() && each.numel() > 0;
  };
  if (!fits(input) || state.size() != (cell == Cell::Lstm ? 2 : 1) ||
      !c10::impl::tls_is_dispatch_key_excluded(c10::DispatchKey::AutocastXLA)) {
    return false;
  }
  const int64_t width = state_shape.back();
  const int64_t gates = cell == Cell::Lstm ? 4 : cell == Cell::Gru ? 3 : 1;
  for (size_t index = 0; index < weights.size(); ++index) {
    const Tensor& each = weights[index];
    const size_t role = index % weights_per_run;
    if (!fits(each) || each.dim() != (role < 2 ? 2 : 1) || each.size(0) != gates * width ||
        (index == 0 && each.size(1) != input.size(-1)) || (role == 1 && each.size(1) != width)) {
      return false;
    }
  }
  return std::ranges::all_of(
      state, [&](const Tensor& each) { return fits(each) && each.sizes() == state_shape; });
}

// Between the rows of a packed sequence and [steps, batch, ...]. The lengths are thus data, and
// other lengths need no other plan for the recurrence.
class Padding {
 public:
  // `batches` says how many sequences are still going at each step.
  Padding(at::IntArrayRef batches, at::Device device) {
    std::vector<int64_t> rows;
    std::vector<int64_t> places;
    for (const int64_t count : batches) {
      for (int64_t sequence = 0; sequence < batches.front(); ++sequence) {
        if (sequence < count) places.push_back(std::ssize(rows));
        rows.push_back(sequence < count ? std::ssize(places) - 1 : -1);
      }
    }
    const Tensor table = at::tensor(rows).view({std::ssize(batches), batches.front(), 1});
    active = table.ge(0).to(device);
    rows_ = table.clamp_min(0).flatten().to(device);
    places_ = at::tensor(places).to(device);
  }

  Tensor pad(const Tensor& x) const {
    return x.index_select(0, rows_).view({active.size(0), active.size(1), x.size(1)});
  }
  Tensor pack(const Tensor& x) const { return x.flatten(0, 1).index_select(0, places_); }

  Tensor active;

 private:
  Tensor rows_;
  Tensor places_;
};

struct Network {
  Cell cell;
  TensorList state;
  TensorList weights;
  bool has_biases;
  int64_t layers;
  double dropout;
  bool trains;
  bool is_bidirectional;

  // The output, and the last hidden and cell states.
  using Result = std::optional<std::tuple<Tensor, Tensor, Tensor>>;

  Result run_padded(const Tensor& input, bool batch_first) const {
    if (input.dim() != 3 || !takes(input, input.size(batch_first ? 0 : 1))) return std::nullopt;
    auto [output, hidden, cells] =
        run(batch_first ? input.transpose(0, 1).contiguous() : input, {});
    return std::tuple(batch_first ? output.transpose(0, 1) : output, hidden, cells);
  }

  Result run_packed(const Tensor& data, const Tensor& sizes) const {
    if (data.dim() != 2 || !is_plain_float(data) || !sizes.is_cpu() ||
        sizes.scalar_type() != at::kLong || sizes.dim() != 1 || sizes.numel() == 0 ||
        !sizes.is_contiguous() || !sizes.has_storage()) {
      return std::nullopt;
    }
    const at::IntArrayRef batches(sizes.const_data_ptr<int64_t>(), sizes.numel());
    const bool is_packed = std::ranges::is_sorted(batches, std::greater()) && batches.back() > 0 &&
                           std::reduce(batches.begin(), batches.end()) == data.size(0);
    if (!is_packed || !takes(data, batches.front())) return std::nullopt;
    return run(data, Padding(batches, data.device()));
  }

 private:
  int64_t directions() const { return is_bidirectional ? 2 : 1; }
  int64_t runs() const { return layers * directions(); }
  size_t weights_per_run() const { return has_biases ? 4 : 2; }

  bool takes(const Tensor& input, int64_t batch) const {
    return layers > 0 && !state.empty() && state[0].dim() == 3 &&
           weights.size() == runs() * weights_per_run() &&
           is_usual(cell, input, state, {runs(), batch, state[0].size(2)}, weights,
                    weights_per_run());
  }

  std::tuple<Tensor, Tensor, Tensor> run(Tensor x, const std::optional<Padding>& padding) const {
    std::vector<Tensor> hidden = state[0].unbind();
    std::vector<Tensor> cells =
        cell == Cell::Lstm ? state[1].unbind() : std::vector<Tensor>(runs());
    for (int64_t first = 0; first < runs(); first += directions()) {
      if (first > 0 && trains && dropout != 0) x = at::dropout(x, dropout, true);
      std::vector<Tensor> outputs;
      for (int64_t run = first; run < first + directions(); ++run) {
        const Weights own{weights.slice(run * weights_per_run(), weights_per_run())};
        Recurrence recurrence = own.recurrence(cell);
        recurrence.is_reversed = run > first;
        if (padding) recurrence.active = padding->active;
        const Tensor projected = own.project(cell, x);
        RecurrentState last{hidden[run], cells[run]};
        const Tensor output = recurrence.run(padding ? padding->pad(projected) : projected, last);
        outputs.push_back(padding ? padding->pack(output) : output);
        hidden[run] = last.hidden;
        cells[run] = last.cell;
      }
      x = is_bidirectional ? at::cat(outputs, -1) : outputs[0];
    }
    return {x, at::stack(hidden), cell == Cell::Lstm ? at::stack(cells) : Tensor()};
  }
};

// An LSTM's state is a list of two tensors, and it gives both back. The others have one.
template <typename State>
auto results_of(const std::tuple<Tensor, Tensor, Tensor>& all) {
  if constexpr (std::is_same_v<State, TensorList>) {
    return all;
  } else {
    return std::tuple(std::get<0>(all), std::get<1>(all));
  }
}

template <typename State>
using Outputs = decltype(results_of<State>({}));
template <typename State>
using Padded = Outputs<State> (*)(const Tensor&, State, TensorList, bool, int64_t, double, bool,
                                  bool, bool);
template <typename State>
using Packed = Outputs<State> (*)(const Tensor&, const Tensor&, State, TensorList, bool, int64_t,
                                  double, bool, bool);

// The last two are PyTorch's own kernels.
template <Cell kCell, typename State, Padded<State> kPadded, Packed<State> kPacked>
struct Kernels {
  static Outputs<State> padded(const Tensor& x, State state, TensorList weights, bool has_biases,
                               int64_t layers, double dropout, bool trains, bool both_ways,
                               bool batch_first) {
    const Network network{kCell, state, weights, has_biases, layers, dropout, trains, both_ways};
    if (const Network::Result own = network.run_padded(x, batch_first))
      return results_of<State>(*own);
    return kPadded(x, state, weights, has_biases, layers, dropout, trains, both_ways, batch_first);
  }

  static Outputs<State> packed(const Tensor& x, const Tensor& sizes, State state,
                               TensorList weights, bool has_biases, int64_t layers, double dropout,
                               bool trains, bool both_ways) {
    const Network network{kCell, state, weights, has_biases, layers, dropout, trains, both_ways};
    if (const Network::Result own = network.run_packed(x, sizes)) return results_of<State>(*own);
    return kPacked(x, sizes, state, weights, has_biases, layers, dropout, trains, both_ways);
  }

  static void add_to(torch::Library& library, const std::string& name) {
    library.impl((name + ".input").c_str(), TORCH_FN(padded));
    library.impl((name + ".data").c_str(), TORCH_FN(packed));
  }
};

using Bias = std::optional<Tensor>;

std::optional<RecurrentState> run_cell(Cell cell, const Tensor& x, TensorList state,
                                       const std::array<Tensor, 4>& all) {
  const Weights weights{{all.data(), all[2].defined() || all[3].defined() ? 4U : 2U}};
  if (x.dim() != 2 || state.empty() || state[0].dim() != 2 ||
      !is_usual(cell, x, state, {x.size(0), state[0].size(1)}, weights.all, weights.all.size())) {
    return std::nullopt;
  }
  return weights.recurrence(cell).step(weights.project(cell, x),
                                       {state[0], cell == Cell::Lstm ? state[1] : Tensor()});
}

std::tuple<Tensor, Tensor> lstm_cell(const Tensor& x, TensorList state, const Tensor& for_input,
                                     const Tensor& for_hidden, const Bias& input_bias,
                                     const Bias& hidden_bias) {
  const std::array all{for_input, for_hidden, input_bias.value_or(Tensor()),
                       hidden_bias.value_or(Tensor())};
  if (const auto own = run_cell(Cell::Lstm, x, state, all)) return {own->hidden, own->cell};
  return at::native::lstm_cell(x, state, for_input, for_hidden, input_bias, hidden_bias);
}

Tensor gru_cell(const Tensor& x, const Tensor& state, const Tensor& for_input,
                const Tensor& for_hidden, const Bias& input_bias, const Bias& hidden_bias) {
  const std::array all{for_input, for_hidden, input_bias.value_or(Tensor()),
                       hidden_bias.value_or(Tensor())};
  if (const auto own = run_cell(Cell::Gru, x, state, all)) return own->hidden;
  return at::native::gru_cell(x, state, for_input, for_hidden, input_bias, hidden_bias);
}

}  // namespace

void register_recurrent_layers() {
  namespace native = at::native;
  for (const c10::DispatchKey key : {c10::DispatchKey::AutogradXLA, c10::DispatchKey::XLA}) {
    torch::Library& library = kernels_for(key);
    Kernels<Cell::Lstm, TensorList, native::lstm, native::lstm>::add_to(library, "lstm");
    Kernels<Cell::Gru, const Tensor&, native::gru, native::gru>::add_to(library, "gru");
    Kernels<Cell::Tanh, const Tensor&, native::rnn_tanh, native::rnn_tanh>::add_to(library,
                                                                                   "rnn_tanh");
    Kernels<Cell::Relu, const Tensor&, native::rnn_relu, native::rnn_relu>::add_to(library,
                                                                                   "rnn_relu");
    library.impl("lstm_cell", TORCH_FN(lstm_cell));
    library.impl("gru_cell", TORCH_FN(gru_cell));
  }
}

}  // namespace quickmatch::bridge
