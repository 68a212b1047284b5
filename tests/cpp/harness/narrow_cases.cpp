#include "harness/narrow_cases.h"

#include <algorithm>
#include <cmath>

#include "ir/number.h"

namespace quickmatch::testing {
namespace {

using enum DType;

class CaseBuilder {
 public:
  CaseBuilder(const NarrowShape& shape, DType rounding, uint64_t seed)
      : shape_(shape), rounding_(rounding), random_(seed) {}

  RandomCase build(Scheme scheme) && {
    for (const Value output : outputs(scheme)) case_.graph.outputs.push_back(output.id());
    return std::move(case_);
  }

 private:
  Value input(const Type& type, int64_t min, int64_t max, double unit = 1) {
    std::vector<double> numbers(type.elements());
    for (double& number : numbers) {
      number = static_cast<double>(random_.between(min, max)) * unit;
      if (is_float(type.dtype)) number = round_to(type.dtype, number);
    }
    case_.inputs.arguments.push_back(Array::of(type, numbers));
    return parameter(case_.graph, std::ssize(case_.inputs.arguments) - 1, type);
  }
  Value halves(Dims shape) {
    return convert(input({shape_.half, std::move(shape)}, -1000, 1000, 1e-3), rounding_);
  }
  Value scales(Dims shape) {
    return convert(input({shape_.half, std::move(shape)}, 50, 200, 1e-4), F32);
  }
  Value codes(Dims shape) {
    const int64_t limit = shape_.has_nibbles ? 8 : 128;
    return input({I8, std::move(shape)}, -limit, limit - 1);
  }
  Value rounded(Value x) const { return convert(convert(x, rounding_), F32); }
  Value linear(Value x, Value weights) const {
    return dot(
        convert(x, rounding_),
        transpose(convert(reshape(weights, {shape_.columns, shape_.depth}), rounding_), 0, 1));
  }
  Value activations() { return halves({shape_.rows, shape_.depth}); }

  Value dequantized(int64_t group) {
    const Dims by_group = {shape_.columns, shape_.depth / group, 1};
    const Value bytes = rounded(codes({shape_.columns, shape_.depth / group, group}));
    // Not the zero points: the harness puts this argument after other bytes, which are not zero.
    const Value scale = scales(by_group);
    const int64_t limit = shape_.has_zero_points ? 7 : 0;
    const Value centered = rounded(bytes - rounded(input({I8, by_group}, -limit, limit)));
    return centered * scale;
  }

  // As torchao does it: quantized with a scale and a zero point for each row, and expanded again.
  Value requantized() {
    const Value x = convert(activations(), F32);
    const Value zero = rounded(input({I8, {shape_.rows, 1}}, -30, 30));
    const Value bytes = convert(minimum(maximum(round(x * 128) + zero, -128), 127), I8);
    return rounded(rounded(bytes) - zero) * scales({shape_.rows, 1});
  }

  std::vector<Value> convolution() {
    const int64_t stride = random_.among({1, 1, 2});
    const int64_t size = random_.among({1, 3});
    const ConvSpec spec{{stride, stride}, {size / 2, size / 2}, {1, 1}};
    const Value x = halves({2, shape_.depth / 2, 3, std::min<int64_t>(shape_.rows, 8)});
    const Value weight = halves({std::min<int64_t>(shape_.columns, 32), x.size(1), size, size});
    const Value y = conv(x, weight, spec);
    const Value grad = halves(y.shape());
    return {y, conv_input_grad(grad, weight, x.shape(), spec),
            conv_weight_grad(grad, x, weight.shape(), spec)};
  }

  std::vector<Value> attended() {
    const Dims keys = {1, 2, shape_.columns, std::min<int64_t>(shape_.depth, 32)};
    const AttentionInputs inputs{.query = halves({1, 4, shape_.rows, keys[3]}),
                                 .key = halves(keys),
                                 .value = halves(keys),
                                 .scale = 0.25,
                                 .causal = random_.one_in(2)};
    const auto [output, log_sum_exp] = attention(inputs);
    const auto [query, key, value] =
        attention_grad(halves(output.shape()), inputs, {convert(output, rounding_), log_sum_exp});
    return {output, query, key, value};
  }

  std::vector<Value> outputs(Scheme scheme) {
    const auto [rows, columns, depth, group, half, has_nibbles, has_zero_points] = shape_;
    switch (scheme) {
      case Scheme::Half: {
        const Value weights = halves({columns, depth});
        return {linear(activations(), weights)};
      }
      case Scheme::HalfGradient: {
        const Value grad = transpose(halves({depth, rows}), 0, 1);
        return {dot(grad, halves({depth, columns}))};
      }
      case Scheme::Convolution:
        return convolution();
      case Scheme::Attention:
        return attended();
      case Scheme::IntegerMatmul: {
        const Value b =
            has_zero_points ? codes({depth, columns}) : transpose(codes({columns, depth}), 0, 1);
        const Value a = random_.one_in(2) ? input({U8, {rows, depth}}, 0, 255)
                                          : input({I8, {rows, depth}}, -128, 127);
        return {dot(a, random_.one_in(3) ? b ^ 1 : b)};
      }
      case Scheme::ByChannel:
      case Scheme::ByGroup: {
        const Value weights = dequantized(scheme == Scheme::ByGroup ? group : depth);
        return {linear(activations(), weights)};
      }
      case Scheme::DynamicByChannel:
      case Scheme::DynamicByGroup: {
        const Value weights = dequantized(scheme == Scheme::DynamicByGroup ? group : depth);
        return {linear(requantized(), weights)};
      }
      case Scheme::LookUp: {
        const Value bytes = input({U8, {columns * depth / group, group / 2, 1}}, 0, 255);
        const Value table = halves({16});
        const Value scale = scales({bytes.size(0), 1, 1});
        const auto entry = [&](Value code) {
          return rounded(convert(gather(table, {convert(code, I64)}), F32) * scale);
        };
        const Value weights = concat({entry(shift_right(bytes, 4)), entry(bytes & 15)}, 2);
        return {linear(activations(), weights)};
      }
      case Scheme::HalvesOfTheColumns: {
        const Value bytes = input({U8, {columns * depth / group / 2, group}}, 0, 255);
        const Value both = rounded(concat({bytes & 15, shift_right(bytes & 240, 4)}, 0));
        const Value scaled = rounded(scales({both.size(0), 1}) * both);
        const Value weights = scaled - scales({both.size(0), 1});
        return {linear(activations(), weights)};
      }
      case Scheme::Transposed: {
        const Value weights = convert(reshape(dequantized(group), {columns, depth}), rounding_);
        return {dot(halves({rows, columns}), weights)};
      }
    }
    return {};
  }

  const NarrowShape shape_;
  const DType rounding_;
  Random random_;
  RandomCase case_;
};

}  // namespace

RandomCase narrow_case(Scheme scheme, const NarrowShape& shape, DType rounding, uint64_t seed) {
  return CaseBuilder(shape, rounding, seed).build(scheme);
}

cpu::ArgumentBounds bounds_of(const RandomCase& narrow) {
  cpu::ArgumentBounds bounds;
  for (const NodeId id : cpu::quantized_weights(narrow.graph)) {
    const int64_t index = narrow.graph[id].ints[0];
    const auto [min, max] = std::ranges::minmax(narrow.inputs.arguments[index].words);
    bounds[index] = {min, max};
  }
  return bounds;
}

double relative_error(const Array& actual, const Array& exact) {
  double difference = 0;
  double size = 1e-30;
  for (int64_t index = 0; index < exact.size(); ++index) {
    difference += std::pow(actual.number(index) - exact.number(index), 2);
    size += std::pow(exact.number(index), 2);
  }
  return std::sqrt(difference / size);
}

}  // namespace quickmatch::testing
