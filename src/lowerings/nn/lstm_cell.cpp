// The elementwise part of an LSTM cell, which follows its two matmuls, and its gradient.
#include "lowerings/arithmetic.h"
#include "lowerings/promotion.h"

namespace quickmatch::lowering {
namespace {

// [batch, 4 * width] as the input, forget, cell and output gates.
std::array<Value, 4> split_gates(Value gates) {
  const int64_t width = gates.size(1) / 4;
  const auto at = [&](int index) { return slice(gates, 1, index * width, width); };
  return {at(0), at(1), at(2), at(3)};
}

// The workspace holds the four gates, after their activations.
const Registrar lstm_cells([] {
  lower("_thnn_fused_lstm_cell",
        [](Value from_input, Value from_hidden, Value cell, Value input_bias, Value hidden_bias) {
          const Math math(Domain::Floats, {from_input, from_hidden, cell, input_bias, hidden_bias});
          decline_unless(cell.rank() == 2 && from_input.shape() == from_hidden.shape() &&
                         from_input.shape() == Dims{cell.size(0), 4 * cell.size(1)} &&
                         bool(input_bias) == bool(hidden_bias));
          Value sums = math(from_input) + math(from_hidden);
          if (input_bias) sums = sums + (math(input_bias) + math(hidden_bias));
          const auto [in, forget, candidate, out] = split_gates(sums);
          const std::array gates{sigmoid(in), sigmoid(forget), tanh(candidate), sigmoid(out)};
          const Value next = mul_add(gates[1], math(cell), gates[0] * gates[2]);
          return std::array{math.result(gates[3] * tanh(next)), math.result(next),
                            math.result(concat(gates, 1))};
        });

  lower("_thnn_fused_lstm_cell_backward_impl", [](Value hidden_grad, Value next_grad, Value cell,
                                                  Value next, Value workspace, bool has_bias) {
    const Math math(Domain::Floats, {cell, next, workspace, hidden_grad, next_grad});
    decline_unless(workspace.rank() == 2);
    const auto or_zero = [&](Value grad) { return math(grad ? grad : full_like(cell, 0)); };
    const auto [in, forget, candidate, out] = split_gates(math(workspace));
    const Value tanh_next = tanh(math(next));
    const Value through_output = or_zero(hidden_grad) * out;
    const Value cell_grad =
        mul_add(through_output, mul_add(-tanh_next, tanh_next, 1), or_zero(next_grad));
    const Value previous_grad = cell_grad * forget;
    const Value sums =
        concat({cell_grad * candidate * in * (1 - in), previous_grad * math(cell) * (1 - forget),
                cell_grad * in * mul_add(-candidate, candidate, 1),
                through_output * tanh_next * (1 - out)},
               1);
    return std::array{math.result(sums), math.result(previous_grad),
                      has_bias ? math.result(sum(sums, {0})) : Value()};
  });
});

}  // namespace
}  // namespace quickmatch::lowering
