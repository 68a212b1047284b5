#include "cpu/decompose/convolution.h"

#include <llvm/ADT/SmallVector.h>

#include <algorithm>
#include <numeric>
#include <vector>

#include "cpu/decompose/matmul.h"

namespace quickmatch::cpu {
namespace {

// [n, c, space...] to a padded [n, space..., c].
Value channels_last(Value x, DimsRef before, DimsRef after, int64_t zero_channels = 0) {
  const auto spatial = [](DimsRef amounts, int64_t channels) {
    Dims all(amounts.size() + 2, 0);
    std::ranges::copy(amounts, all.begin() + 1);
    all.back() = channels;
    return all;
  };
  return pad(move_dim(x, 1, x.rank() - 1), spatial(before, 0), spatial(after, zero_channels), 0);
}

Value channels_first(Value x, DimsRef shape) {
  Dims last(shape);
  std::rotate(last.begin() + 1, last.begin() + 2, last.end());
  return move_dim(reshape(x, last), static_cast<int>(last.size()) - 1, 1);
}

// Along one dimension, the input positions start, start + stride, ... meet the same kernel taps.
struct Phase {
  int64_t start;
  int64_t positions;
  int64_t first_tap;
  int64_t taps;
  int64_t first_output;  // that the first tap brings to the first position; it may be padding
};

struct PhasedDim {
  std::vector<Phase> phases;
  int64_t tap_step;     // from one of a phase's taps to the next
  int64_t output_step;  // how far back in the output that step leads
  // The output has one position, so each position of the input meets a tap of its own.
  bool is_spread = false;
};

PhasedDim phases_of(int64_t size, int64_t kernel, int64_t stride, int64_t padding,
                    int64_t dilation) {
  if (size > 1 && dilation == 1 && size + 2 * padding == kernel)
    return {{{0, size, padding, 1, 0}}, 1, 1, true};
  const int64_t common = std::gcd(stride, dilation);
  PhasedDim dim{{}, stride / common, dilation / common};
  for (int64_t tap = 0; tap < std::min(kernel, dim.tap_step); ++tap) {
    const int64_t start = ((tap * dilation - padding) % stride + stride) % stride;
    if (start >= size) continue;
    dim.phases.push_back({start, (size - start - 1) / stride + 1, tap,
                          (kernel - tap - 1) / dim.tap_step + 1,
                          (start + padding - tap * dilation) / stride});
  }
  return dim;
}

// Whether the channels, each with filters of its own, would fill few of a vector's lanes.
bool suits_planes(Value weight, DimsRef output_shape, const ConvSpec& spec, const Target& target) {
  const int64_t lanes = target.vector_bytes / size_of(weight.dtype());
  return spec.groups > 1 && weight.size(1) == 1 && 2 * weight.size(0) <= lanes &&
         !is_half(weight.dtype()) && spec.stride.back() == 1 && output_shape.back() >= 2 * lanes;
}

// With the channels first, as in the IR, so that the lanes run along an image's lines.
Value convolve_planes(Value x, Value weight, DimsRef output_shape, const ConvSpec& spec) {
  const auto rank = static_cast<int>(spec.stride.size());
  Dims padding(2, 0);
  padding.append(spec.padding);
  const Value input = pad(x, padding, padding, 0);
  const Dims in = row_major_strides(input.shape());
  const Dims w = row_major_strides(weight.shape());
  const int64_t outputs = weight.size(0) / spec.groups;
  Contraction loops(input, weight);
  loops.add(x.size(0), in[0], 0);
  loops.add(spec.groups, in[1], outputs * w[0]);
  loops.add(outputs, 0, w[0]);
  for (int dim = 0; dim < rank; ++dim)
    loops.add(output_shape[dim + 2], in[dim + 2] * spec.stride[dim], 0);
  for (int dim = 0; dim < rank; ++dim)
    loops.add(weight.size(dim + 2), in[dim + 2] * spec.dilation[dim], w[dim + 2]);
  return reshape(loops.sum_last(rank), output_shape);
}

}  // namespace

Value expand_conv(Value x, Value weight, const ConvSpec& spec, const Machine& machine,
                  WinogradGuard& guard) {
  const auto rank = static_cast<int>(spec.stride.size());
  const Dims shape = spec.output_shape(x.shape(), weight.shape());
  // Dot instructions take channels in pairs, so an image's three get a fourth, of zeros.
  const int64_t spare = spec.groups == 1 ? x.size(1) % 2 : 0;
  const MatmulSize size{product(shape) / shape[1], weight.size(0) / spec.groups,
                        (weight.size(1) + spare) * product(DimsRef(weight.shape()).drop_front(2))};
  std::tie(x, weight) = factors_for(x, weight, size, machine.target);
  if (suits_planes(weight, shape, spec, machine.target))
    return convolve_planes(x, weight, shape, spec);
  if (const Value result = winograd_conv(x, weight, spec, machine, guard))
    return channels_first(result, shape);
  Dims zero_channels(weight.rank(), 0);
  zero_channels[1] = is_half(x.dtype()) ? spare : 0;
  weight = pad(weight, Dims(weight.rank(), 0), zero_channels, 0);
  const Value input = channels_last(x, spec.padding, spec.padding, zero_channels[1]);
  const Dims in = row_major_strides(input.shape());
  const Dims w = row_major_strides(weight.shape());
  const int64_t outputs = weight.size(0) / spec.groups;

  Contraction loops(input, weight);
  loops.add(shape[0], in[0], 0);
  for (int dim = 0; dim < rank; ++dim) loops.add(shape[dim + 2], in[dim + 1] * spec.stride[dim], 0);
  loops.add(spec.groups, weight.size(1), outputs * w[0]);
  loops.add(outputs, 0, w[0]);
  for (int dim = 0; dim < rank; ++dim)
    loops.add(weight.size(dim + 2), in[dim + 1] * spec.dilation[dim], w[dim + 2]);
  loops.add(weight.size(1), 1, w[1]);
  return channels_first(loops.sum_last(rank + 1), shape);
}

// Each phase of a strided convolution is a dense one over some of the taps, so no zero that the
// stride would insert is ever multiplied.
Value expand_conv_input_grad(Value grad, Value weight, DimsRef input_shape, const ConvSpec& spec,
                             const Machine& machine, WinogradGuard& guard) {
  const MatmulSize size{product(input_shape) / input_shape[1], weight.size(1),
                        weight.size(0) / spec.groups};
  std::tie(grad, weight) = factors_for(grad, weight, size, machine.target);
  if (const Value result = winograd_input_grad(grad, weight, input_shape, spec, machine, guard))
    return channels_first(result, input_shape);
  const auto rank = static_cast<int>(spec.stride.size());
  std::vector<PhasedDim> dims;
  Dims before(rank, 0);
  Dims after(rank, 0);
  int64_t combinations = 1;
  for (int dim = 0; dim < rank; ++dim) {
    dims.push_back(phases_of(input_shape[dim + 2], weight.size(dim + 2), spec.stride[dim],
                             spec.padding[dim], spec.dilation[dim]));
    combinations *= std::ssize(dims[dim].phases);
    for (const Phase& phase : dims[dim].phases) {
      before[dim] =
          std::max(before[dim], (phase.taps - 1) * dims[dim].output_step - phase.first_output);
      const int64_t reach = dims[dim].is_spread ? 1 : phase.positions;
      after[dim] = std::max(after[dim], phase.first_output + reach - grad.size(dim + 2));
    }
  }
  const Value padded = channels_last(grad, before, after);
  const Dims dy = row_major_strides(padded.shape());
  const Dims w = row_major_strides(weight.shape());
  const int64_t outputs = weight.size(0) / spec.groups;
  Dims shape(input_shape);
  std::rotate(shape.begin() + 1, shape.begin() + 2, shape.end());

  Value result = full(grad.graph(), {accumulator_of(grad.dtype()), shape}, 0);
  for (int64_t combination = 0; combination < combinations; ++combination) {
    llvm::SmallVector<Phase, 3> phases;
    for (int64_t rest = combination; const PhasedDim& dim : dims) {
      phases.push_back(dim.phases[rest % std::ssize(dim.phases)]);
      rest /= std::ssize(dim.phases);
    }
    Window place = Window::identity(shape);
    Contraction loops(padded, weight);
    loops.add(shape[0], dy[0], 0);
    for (int dim = 0; dim < rank; ++dim) {
      const bool is_spread = dims[dim].is_spread;
      loops.add(phases[dim].positions, is_spread ? 0 : dy[dim + 1], is_spread ? w[dim + 2] : 0);
      loops.start_at((phases[dim].first_output + before[dim]) * dy[dim + 1],
                     phases[dim].first_tap * w[dim + 2]);
      place.shape[dim + 1] = phases[dim].positions;
      place.offset += phases[dim].start * place.strides[dim + 1];
      place.strides[dim + 1] *= is_spread ? 1 : spec.stride[dim];
    }
    loops.add(spec.groups, outputs, outputs * w[0]);
    loops.add(weight.size(1), 0, w[1]);
    for (int dim = 0; dim < rank; ++dim) {
      loops.add(phases[dim].taps, -dims[dim].output_step * dy[dim + 1],
                dims[dim].tap_step * w[dim + 2]);
    }
    loops.add(outputs, 1, w[0]);
    const Value part = reshape(loops.sum_last(rank + 1), place.shape);
    result = place.shape == shape ? part : update(result, part, place);
  }
  return channels_first(result, input_shape);
}

Value expand_conv_weight_grad(Value grad, Value x, DimsRef weight_shape, const ConvSpec& spec,
                              const Machine& machine, WinogradGuard& guard) {
  const MatmulSize size{product(weight_shape.drop_front()), weight_shape[0] / spec.groups,
                        grad.elements() / grad.size(1)};
  std::tie(grad, x) = factors_for(grad, x, size, machine.target);
  if (const Value result = winograd_weight_grad(grad, x, weight_shape, spec, machine, guard))
    return result;
  constexpr int64_t kFewChannels = 16;
  const auto rank = static_cast<int>(spec.stride.size());
  const Value input = channels_last(x, spec.padding, spec.padding);
  const Value output = move_dim(grad, 1, rank + 1);
  const Dims in = row_major_strides(input.shape());
  const Dims dy = row_major_strides(output.shape());
  const int64_t outputs = weight_shape[0] / spec.groups;

  // The result is the weight transposed. But a few channels make poor rows by themselves, so they
  // go next to the taps, which continue them in the input.
  const bool channels_lead = weight_shape[1] >= kFewChannels;
  Contraction loops(input, output);
  if (channels_lead) loops.add(weight_shape[1], 1, 0);
  for (int dim = 0; dim < rank; ++dim)
    loops.add(weight_shape[dim + 2], in[dim + 1] * spec.dilation[dim], 0);
  if (!channels_lead) loops.add(weight_shape[1], 1, 0);
  loops.add(spec.groups, weight_shape[1], outputs);
  loops.add(outputs, 0, 1);
  loops.add(x.size(0), in[0], dy[0]);
  for (int dim = 0; dim < rank; ++dim)
    loops.add(grad.size(dim + 2), in[dim + 1] * spec.stride[dim], dy[dim + 1]);

  Value result = loops.sum_last(rank + 1);
  Dims shape(DimsRef(result.node().type.shape).drop_back(2));
  shape.push_back(weight_shape[0]);
  result = reshape(result, shape);
  if (!channels_lead) result = move_dim(result, rank, 0);
  return move_dim(result, rank + 1, 0);
}

}  // namespace quickmatch::cpu
