// The loop over time of a recurrent layer, with one autograd node.
//
// It is recorded as one call for every few steps, with optimization barriers between the calls. So
// all of them share one executable, however long the sequences are and wherever each one ends.
#pragma once

#include <ATen/core/Tensor.h>

namespace quickmatch::bridge {

enum class Cell : uint8_t { Lstm, Gru, Tanh, Relu };

struct RecurrentState {
  at::Tensor hidden;
  at::Tensor cell;  // of an LSTM
};

struct Recurrence {
  Cell cell;
  at::Tensor weight;
  at::Tensor bias;    // may be undefined
  at::Tensor active;  // bool [steps, batch, 1], or undefined if no sequence ends early
  bool is_reversed = false;

  // One step, by operators that PyTorch can differentiate. `projected` is the input's part in the
  // gates.
  RecurrentState step(const at::Tensor& projected, const RecurrentState& state) const;
  // The hidden states of all steps, from `projected` [steps, batch, gates]. It updates `state`.
  at::Tensor run(const at::Tensor& projected, RecurrentState& state) const;
};

}  // namespace quickmatch::bridge
