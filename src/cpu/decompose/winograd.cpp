#include "cpu/decompose/winograd.h"

#include <algorithm>
#include <limits>
#include <utility>
#include <vector>

#include "cpu/decompose/matmul.h"
#include "cpu/fusion/inlining.h"
#include "support/function_ref.h"
#include "support/rounding.h"

namespace quickmatch::cpu {
namespace {

// The harmonic mean of the two counts: the saving grows with their product, the cost with their
// sum.
constexpr int64_t kMinChannels = 32;
constexpr int64_t kMinTiles = 16;
constexpr int64_t kMinTilesIfTrained = 64;  // which must also repay the weight's transform
// Transformed images take four times the memory, so a batch is taken in parts of about this size.
constexpr int64_t kPartBytes = int64_t{32} << 20;

// The 2x2 blocks that cover each image of an output of [n, channels, height, width].
struct Tiles {
  explicit Tiles(DimsRef shape)
      : height(shape[2]),
        width(shape[3]),
        down(divide_up(height, 2)),
        across(divide_up(width, 2)) {}

  bool are_enough(int64_t batch, int64_t min_tiles) const {
    return std::min(height, width) > 1 && batch * down * across >= min_tiles;
  }
  // Of one image's operand and result.
  int64_t bytes(int64_t channels, int64_t outputs) const {
    return 16 * down * across * (channels + outputs) * size_of(DType::F32);
  }

  int64_t height, width, down, across;
};

// Calls visit(first, count) for even parts of a batch.
void for_each_part(int64_t batch, int64_t image_bytes, FunctionRef<void(int64_t, int64_t)> visit) {
  constexpr int64_t kMaxParts = 16;
  const int64_t count =
      divide_up(batch, std::min(divide_up(batch * image_bytes, kPartBytes), kMaxParts));
  for (int64_t first = 0; first < batch; first += count)
    visit(first, std::min(count, batch - first));
}

// The transforms are kernels of their own. Among many threads, the barriers after those can
// take longer than the multiplications that they save.
bool repays_transforms(DimsRef output_shape, DimsRef weight_shape, const Machine& machine) {
  constexpr double kKernels = 5;
  constexpr double kSavedShare = 1 - 16.0 / 36;
  if (machine.threads < machine.tuning().threads.min_for_two_way_split) return true;
  const double lanes = machine.target.vector_bytes / static_cast<double>(size_of(DType::F32));
  const double direct = static_cast<double>(product(output_shape)) *
                        static_cast<double>(product(weight_shape.drop_front())) /
                        (lanes * machine.tuning().narrow.multiplies_per_cycle * machine.threads);
  return kSavedShare * direct > kKernels * machine.barrier_cycles();
}

bool suits(Value x, DimsRef output_shape, DimsRef weight_shape, const ConvSpec& spec,
           const Machine& machine) {
  const Dims ones = {1, 1};
  return x.dtype() == DType::F32 && !x.graph().numerics.convolves_directly && spec.groups == 1 &&
         spec.stride == ones && spec.dilation == ones && weight_shape[2] == 3 &&
         weight_shape[3] == 3 &&
         2 * weight_shape[0] * weight_shape[1] >=
             kMinChannels * (weight_shape[0] + weight_shape[1]) &&
         repays_transforms(output_shape, weight_shape, machine);
}

int64_t min_tiles(Value weight) {
  while (weight.op() == Op::View || weight.op() == Op::Convert) weight = weight.operand(0);
  const bool is_constant = weight.op() == Op::Parameter && weight.node().ints[1] == 0;
  return is_constant ? kMinTiles : kMinTilesIfTrained;
}

// Each transform works along one dimension, and is applied to the rows and to the columns.
Value transform_data(Value d, int dim) {
  const auto at = [&](int index) { return slice(d, dim, index, 1); };
  return concat({at(0) - at(2), at(1) + at(2), at(2) - at(1), at(1) - at(3)}, dim);
}

Value transform_weight(Value g, int dim) {
  const auto at = [&](int index) { return slice(g, dim, index, 1); };
  return concat({at(0), (at(0) + at(2) + at(1)) * 0.5, (at(0) + at(2) - at(1)) * 0.5, at(2)}, dim);
}

// One of the two outputs along `dim`.
Value transform_back(Value m, int dim, int output) {
  const auto at = [&](int index) { return slice(m, dim, index, 1); };
  return output == 0 ? at(0) + at(1) + at(2) : at(1) - at(2) - at(3);
}

// The weight's gradient takes the data with one sign moved to the other operand. So it is not
// merged with the forward pass's, which is four times the input's size and would be held until
// then.
Value transform_data_again(Value d, int dim) {
  const auto at = [&](int index) { return slice(d, dim, index, 1); };
  return concat({at(0) - at(2), at(1) + at(2), at(2) - at(1), at(3) - at(1)}, dim);
}

Value transform_grad(Value y, int dim) {
  const auto at = [&](int index) { return slice(y, dim, index, 1); };
  return concat({at(0), at(0) + at(1), at(0) - at(1), at(1)}, dim);
}

Value transform_weight_back(Value m, int dim) {
  const auto at = [&](int index) { return slice(m, dim, index, 1); };
  return concat(
      {at(0) + (at(1) + at(2)) * 0.5, (at(1) - at(2)) * 0.5, at(3) + (at(1) + at(2)) * 0.5}, dim);
}

// From [n, channels, height, width] to [n, down, 4, 4, across, channels].
Value transform_tiles(Value x, const Tiles& tiles, DimsRef padding, int64_t side,
                      Value (*transform)(Value, int)) {
  x = pad(permute(x, {0, 2, 3, 1}), {0, padding[0], padding[1], 0},
          {0, padding[0] + tiles.height % 2, padding[1] + tiles.width % 2, 0}, 0);
  x = transform(permute(unfold(x, 1, side, 2), {0, 1, 4, 2, 3}), 2);
  return transform(permute(unfold(x, 3, side, 2), {0, 1, 2, 5, 3, 4}), 3);
}

// Both are transformed already.
Value convolve_part(Value data, Value filter, const Tiles& tiles) {
  const int64_t channels = filter.size(0);
  const int64_t outputs = filter.size(3);
  const int64_t lines = data.size(0) * tiles.down;
  const int64_t row = tiles.across * channels;

  // Sixteen independent products over the channels.
  Contraction loops(data, filter);
  loops.add(16, row, outputs);
  loops.add(lines, 16 * row, 0);
  loops.add(tiles.across, channels, 0);
  loops.add(outputs, 0, 1);
  loops.add(channels, 1, 16 * outputs);
  const Value product = reshape(loops.sum_last(1), {4, 4, lines, tiles.across, outputs});

  const auto line = [&](int y) {
    const auto pixel = [&](int x) {
      return reshape(transform_back(transform_back(product, 0, y), 1, x),
                     {lines, 1, tiles.across, 1, outputs});
    };
    return concat({pixel(0), pixel(1)}, 3);
  };
  const Value result = reshape(concat({line(0), line(1)}, 1),
                               {data.size(0), 2 * tiles.down, 2 * tiles.across, outputs});
  return slice(slice(result, 1, 0, tiles.height), 2, 0, tiles.width);
}

// `taps` gives [channels, 3, 3, outputs].
Value convolve(Value x, int64_t outputs, FunctionRef<Value()> taps, const Tiles& tiles,
               DimsRef padding) {
  Value filter;
  std::vector<Value> parts;
  for_each_part(x.size(0), tiles.bytes(x.size(1), outputs), [&](int64_t first, int64_t count) {
    // The data comes first, so that its padding stands next to its producer and merges with that.
    const Value data =
        transform_tiles(slice(x, 0, first, count), tiles, padding, 4, transform_data);
    if (!filter) filter = transform_weight(transform_weight(taps(), 1), 2);
    parts.push_back(convolve_part(data, filter, tiles));
  });
  return concat(parts, 0);
}

// The result is [channels, 4, 4, outputs].
Value correlate_part(Value grad, Value x, const Tiles& tiles, DimsRef padding) {
  const int64_t channels = x.size(1);
  const int64_t outputs = grad.size(1);
  Contraction loops(transform_tiles(x, tiles, padding, 4, transform_data_again),
                    transform_tiles(grad, tiles, {0, 0}, 2, transform_grad));
  loops.add(channels, 1, 0);
  loops.add(16, tiles.across * channels, tiles.across * outputs);
  loops.add(outputs, 0, 1);
  loops.add(x.size(0) * tiles.down, 16 * tiles.across * channels, 16 * tiles.across * outputs);
  loops.add(tiles.across, channels, outputs);
  return reshape(loops.sum_last(2), {channels, 4, 4, outputs});
}

}  // namespace

// An infinity or an overflow anywhere on the way leaves an infinity or a NaN in the result.
Value WinogradGuard::watch(Value result) {
  magnitudes_.push_back(sum(abs(result), {2, 3}));
  return result;
}

void WinogradGuard::check() {
  if (magnitudes_.empty()) return;
  Graph& graph = magnitudes_.front().graph();
  const int32_t origin = std::exchange(graph.current_origin, kWinogradCheck);
  Value total = constant(graph, DType::F32, 0);
  for (const Value part : std::exchange(magnitudes_, {})) total = total + sum(part, {0, 1});
  quickmatch::check(total < std::numeric_limits<double>::infinity());
  graph.current_origin = origin;
}

Value winograd_conv(Value x, Value weight, const ConvSpec& spec, const Machine& machine,
                    WinogradGuard& guard) {
  const Dims shape = spec.output_shape(x.shape(), weight.shape());
  if (!suits(x, shape, weight.shape(), spec, machine)) return {};
  const Tiles tiles(shape);
  if (!tiles.are_enough(x.size(0), min_tiles(weight))) return {};
  const auto taps = [&] { return stored_row_major(permute(weight, {1, 2, 3, 0})); };
  return guard.watch(convolve(x, weight.size(0), taps, tiles, spec.padding));
}

Value winograd_input_grad(Value grad, Value weight, DimsRef input_shape, const ConvSpec& spec,
                          const Machine& machine, WinogradGuard& guard) {
  if (!suits(grad, grad.shape(), weight.shape(), spec, machine) ||
      std::ranges::max(spec.padding) > 2)
    return {};
  const Tiles tiles(input_shape);
  if (!tiles.are_enough(grad.size(0), min_tiles(weight))) return {};
  const auto taps = [&] {
    return reverse(stored_row_major(permute(weight, {0, 2, 3, 1})), {1, 2});
  };
  return guard.watch(
      convolve(grad, weight.size(1), taps, tiles, {2 - spec.padding[0], 2 - spec.padding[1]}));
}

Value winograd_weight_grad(Value grad, Value x, DimsRef weight_shape, const ConvSpec& spec,
                           const Machine& machine, WinogradGuard& guard) {
  if (!suits(x, grad.shape(), weight_shape, spec, machine)) return {};
  const Tiles tiles(grad.shape());
  const int64_t image_bytes = tiles.bytes(weight_shape[1], weight_shape[0]);
  if (!tiles.are_enough(x.size(0), kMinTilesIfTrained) || image_bytes > 4 * kPartBytes) return {};
  Value sums;
  for_each_part(x.size(0), image_bytes, [&](int64_t first, int64_t count) {
    const Value part = correlate_part(slice(grad, 0, first, count), slice(x, 0, first, count),
                                      tiles, spec.padding);
    sums = sums ? sums + part : part;
  });

  return permute(guard.watch(transform_weight_back(transform_weight_back(sums, 1), 2)),
                 {3, 0, 1, 2});
}

}  // namespace quickmatch::cpu
