// Recurrent cells, alone and unrolled over a few time steps, with their gradients.
#include "lowerings/arithmetic.h"
#include "lowerings/promotion.h"

namespace quickmatch::lowering {
namespace {

// [batch, count * width] as that many [batch, width].
template <int kCount>
std::array<Value, kCount> split_gates(Value gates) {
  const int64_t width = gates.size(1) / kCount;
  std::array<Value, kCount> parts;
  for (int index = 0; index < kCount; ++index) parts[index] = slice(gates, 1, index * width, width);
  return parts;
}

struct State {
  Value hidden;
  Value cell;  // of an LSTM
};

struct Stepped {
  State next;
  Value workspace;
};

// Of the two sums that went into a cell's gates, and of the old state where it did not go through
// those. A part that is absent is zero.
struct CellGrads {
  Value from_input;
  Value from_hidden;
  State old;
};

// The workspace holds the input, forget, cell and output gates, after their activations.
Stepped lstm_step(Value sums, Value cell) {
  const auto [in, forget, candidate, out] = split_gates<4>(sums);
  const std::array gates{sigmoid(in), sigmoid(forget), tanh(candidate), sigmoid(out)};
  const Value next = mul_add(gates[1], cell, gates[0] * gates[2]);
  return {{gates[3] * tanh(next), next}, concat(gates, 1)};
}

CellGrads lstm_grads(const State& grad, Value cell, Value next, Value workspace) {
  const auto [in, forget, candidate, out] = split_gates<4>(workspace);
  const Value tanh_next = tanh(next);
  const Value through_output = grad.hidden * out;
  const Value cell_grad = mul_add(through_output, mul_add(-tanh_next, tanh_next, 1), grad.cell);
  const Value previous_grad = cell_grad * forget;
  const Value sums = concat(
      {cell_grad * candidate * in * (1 - in), previous_grad * cell * (1 - forget),
       cell_grad * in * mul_add(-candidate, candidate, 1), through_output * tanh_next * (1 - out)},
      1);
  return {sums, sums, {.cell = previous_grad}};
}

// The workspace holds the reset, update and new gates, the old state, and its part in the new gate.
Stepped gru_step(Value from_input, Value from_hidden, Value hidden) {
  const std::array x = split_gates<3>(from_input);
  const std::array h = split_gates<3>(from_hidden);
  const Value reset = sigmoid(x[0] + h[0]);
  const Value keep = sigmoid(x[1] + h[1]);
  const Value fresh = tanh(mul_add(reset, h[2], x[2]));
  return {{mul_add(hidden - fresh, keep, fresh)}, concat({reset, keep, fresh, hidden, h[2]}, 1)};
}

CellGrads gru_grads(Value grad, Value workspace) {
  const auto [reset, keep, fresh, hidden, from_hidden] = split_gates<5>(workspace);
  const Value keep_grad = grad * (hidden - fresh) * keep * (1 - keep);
  const Value fresh_grad = grad * (1 - keep) * mul_add(-fresh, fresh, 1);
  const Value reset_grad = fresh_grad * from_hidden * reset * (1 - reset);
  return {concat({reset_grad, keep_grad, fresh_grad}, 1),
          concat({reset_grad, keep_grad, fresh_grad * reset}, 1),
          {grad * keep}};
}

// The operators with which PyTorch's CUDA kernels follow a cell's matmuls.
const Registrar cells([] {
  lower("_thnn_fused_lstm_cell", [](Value from_input, Value from_hidden, Value cell,
                                    Value input_bias, Value hidden_bias) {
    const Math math(Domain::Floats, {from_input, from_hidden, cell, input_bias, hidden_bias});
    decline_unless(cell.rank() == 2 && from_input.shape() == from_hidden.shape() &&
                   from_input.shape() == Dims{cell.size(0), 4 * cell.size(1)} &&
                   bool(input_bias) == bool(hidden_bias));
    Value sums = math(from_input) + math(from_hidden);
    if (input_bias) sums = sums + (math(input_bias) + math(hidden_bias));
    const auto [next, workspace] = lstm_step(sums, math(cell));
    return std::array{math.result(next.hidden), math.result(next.cell), math.result(workspace)};
  });
  lower("_thnn_fused_lstm_cell_backward_impl", [](Value hidden_grad, Value next_grad, Value cell,
                                                  Value next, Value workspace, bool has_bias) {
    const Math math(Domain::Floats, {cell, next, workspace, hidden_grad, next_grad});
    decline_unless(workspace.rank() == 2);
    const auto or_zero = [&](Value grad) { return math(grad ? grad : full_like(cell, 0)); };
    const CellGrads grads = lstm_grads({or_zero(hidden_grad), or_zero(next_grad)}, math(cell),
                                       math(next), math(workspace));
    return std::array{math.result(grads.from_input), math.result(grads.old.cell),
                      has_bias ? math.result(sum(grads.from_input, {0})) : Value()};
  });

  lower("_thnn_fused_gru_cell", [](Value from_input, Value from_hidden, Value hidden,
                                   Value input_bias, Value hidden_bias) {
    const Math math(Domain::Floats, {from_input, from_hidden, hidden, input_bias, hidden_bias});
    decline_unless(hidden.rank() == 2 && from_input.shape() == from_hidden.shape() &&
                   from_input.shape() == Dims{hidden.size(0), 3 * hidden.size(1)} &&
                   bool(input_bias) == bool(hidden_bias));
    const auto biased = [&](Value x, Value bias) { return bias ? math(x) + math(bias) : math(x); };
    const auto [next, workspace] =
        gru_step(biased(from_input, input_bias), biased(from_hidden, hidden_bias), math(hidden));
    return std::array{math.result(next.hidden), math.result(workspace)};
  });
  lower("_thnn_fused_gru_cell_backward", [](Value grad, Value workspace, bool has_bias) {
    const Math math(Domain::Floats, {grad, workspace});
    decline_unless(grad.rank() == 2 && workspace.shape() == Dims{grad.size(0), 5 * grad.size(1)});
    const auto [by_input, by_hidden, old] = gru_grads(math(grad), math(workspace));
    const auto bias_grad = [&](Value x) { return has_bias ? math.result(sum(x, {0})) : Value(); };
    return std::array{math.result(by_input), math.result(by_hidden), math.result(old.hidden),
                      bias_grad(by_input), bias_grad(by_hidden)};
  });
});

// What a layer keeps of each step ends with the old hidden state, for the weight's gradient.
Stepped step(std::string_view kind, Value from_input, Value from_hidden, const State& old) {
  if (kind == "gru") {
    const auto [next, workspace] = gru_step(from_input, from_hidden, old.hidden);
    return {next, concat({workspace, old.hidden}, 1)};
  }
  const Value sums = from_input + from_hidden;
  if (kind == "lstm") {
    const auto [next, workspace] = lstm_step(sums, old.cell);
    return {next, concat({workspace, old.cell, next.cell, old.hidden}, 1)};
  }
  const Value hidden = kind == "tanh" ? tanh(sums) : maximum(sums, 0);
  return {{hidden}, concat({hidden, old.hidden}, 1)};
}

CellGrads step_back(std::string_view kind, const State& grad, Value kept) {
  const int64_t width = grad.hidden.size(1);
  const auto part = [&](int64_t first, int64_t count) {
    return slice(kept, 1, first * width, count * width);
  };
  if (kind == "gru") return gru_grads(grad.hidden, part(0, 5));
  if (kind == "lstm") return lstm_grads(grad, part(4, 1), part(5, 1), part(0, 4));
  const Value hidden = part(0, 1);
  const Value sums = kind == "tanh" ? grad.hidden * mul_add(-hidden, hidden, 1)
                                    : where(hidden <= 0, 0, grad.hidden);
  return {sums, sums};
}

Value at_step(Value x, int64_t time) {
  return reshape(slice(x, 0, time, 1), DimsRef(x.shape()).drop_front());
}

Value stacked(const std::vector<Value>& steps) {
  return reshape(concat(steps, 0), {std::ssize(steps), steps[0].size(0), steps[0].size(1)});
}

// Sequences that are not `active` at a step keep their state.
State where_active(Value active, int64_t time, const State& next, const State& old) {
  if (!active) return next;
  const Value now = at_step(active, time);
  return {where(now, next.hidden, old.hidden),
          next.cell ? where(now, next.cell, old.cell) : Value()};
}

// The bridge defines these two, and checks their arguments. Tensors are [steps, batch, ...].
const Registrar layers([] {
  lower("quickmatch::_recurrent_steps", [](std::string_view kind, Value projected, Value hidden,
                                           Value cell, Value weight, Value bias, Value active,
                                           bool is_reversed) {
    const Math math(Domain::Floats, {projected});
    const auto narrowed = [&](Value x) { return x ? math.result(x) : x; };
    const int64_t count = projected.size(0);
    std::vector<Value> outputs(count);
    std::vector<Value> kept(count);
    for (int64_t turn = 0; turn < count; ++turn) {
      const int64_t time = is_reversed ? count - 1 - turn : turn;
      const State old{math(hidden), cell ? math(cell) : cell};
      const Value product = dot(hidden, transpose(weight, 0, 1));
      const auto [next, workspace] =
          step(kind, math(at_step(projected, time)), bias ? product + math(bias) : product, old);
      const State state = where_active(active, time, next, old);
      outputs[time] = hidden = narrowed(state.hidden);
      cell = narrowed(state.cell);
      kept[time] = workspace;
    }
    return std::array{stacked(outputs), stacked(kept), hidden, cell};
  });

  // The gradients of the state, and the running totals for the weight and the bias, are wide.
  lower(
      "quickmatch::_recurrent_steps_backward",
      [](std::string_view kind, Value kept, Value output_grads, Value hidden_grad, Value cell_grad,
         Value weight, Value weight_total, Value bias_total, Value active, bool is_reversed) {
        const Math math(Domain::Floats, {weight});
        const int64_t count = kept.size(0);
        std::vector<Value> by_input(count);
        std::vector<Value> by_hidden(count);
        State grad{hidden_grad, cell_grad};
        for (int64_t turn = 0; turn < count; ++turn) {
          const int64_t time = is_reversed ? turn : count - 1 - turn;
          if (output_grads) grad.hidden = grad.hidden + math(at_step(output_grads, time));
          auto [from_input, from_hidden, old] = step_back(kind, grad, at_step(kept, time));
          const auto if_active = [&](Value x) {
            return math.result(active ? where(at_step(active, time), x, 0) : x);
          };
          by_input[time] = if_active(from_input);
          by_hidden[time] =
              from_hidden.same_as(from_input) ? by_input[time] : if_active(from_hidden);
          const Value product = dot(by_hidden[time], weight);
          old.hidden = old.hidden ? old.hidden + product : product;
          grad = where_active(active, time, old, grad);
        }
        const Value rows = concat(by_hidden, 0);
        const int64_t width = weight.size(1);
        const Value hidden =
            reshape(slice(kept, 2, kept.size(2) - width, width), {rows.size(0), width});
        return std::array{
            stacked(by_input), grad.hidden, grad.cell,
            weight_total ? weight_total + dot(transpose(rows, 0, 1), math.result(hidden)) : Value(),
            bias_total ? bias_total + sum(math(rows), {0}) : Value()};
      });
});

}  // namespace
}  // namespace quickmatch::lowering
