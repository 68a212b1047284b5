// The builder's products, convolutions and attention.
#include <llvm/ADT/STLExtras.h>

#include "ir/builder.h"
#include "support/errors.h"

namespace quickmatch {
namespace {

Value with_batch(Value matrices, Dims batch) {
  llvm::append_range(batch, DimsRef(matrices.node().type.shape).take_back(2));
  return broadcast_to(matrices, batch);
}

Value convolution(Op op, Value first, Value second, DimsRef shape, const ConvSpec& spec) {
  return append(first.graph(),
                {op, {first.dtype(), Dims(shape)}, {first.id(), second.id()}, spec.encode()});
}

Value append_attention(Op op, Values leading, const AttentionInputs& inputs) {
  const Value query = inputs.query;
  require(query.rank() == 4 && inputs.key.rank() == 4 && inputs.value.rank() == 4,
          "attention: the query, the key and the value must have rank 4");
  Node node{.op = op, .type = {query.dtype(), {}}};
  for (const Value operand : leading) node.operands.push_back(operand.id());
  node.operands.append({query.id(), inputs.key.id(), inputs.value.id()});
  if (inputs.bias) {
    const Dims scores{query.size(0), query.size(1), query.size(2), inputs.key.size(2)};
    node.operands.push_back(broadcast_to(inputs.bias, scores).id());
  }
  if (inputs.seed) node.operands.push_back(inputs.seed.id());
  node.ints = {inputs.causal, bool(inputs.bias), std::bit_cast<int64_t>(inputs.scale),
               std::bit_cast<int64_t>(inputs.dropout)};
  return append(query.graph(), std::move(node));
}

Value result(Value many, int64_t index, Dims shape) {
  return append(many.graph(), {Op::Result, {many.dtype(), std::move(shape)}, {many.id()}, {index}});
}

}  // namespace

Value dot(Value a, Value b) {
  require(a.rank() >= 2 && b.rank() >= 2, "dot: ", a.node().type, " and ", b.node().type,
          " must both have rank 2 or more");
  Dims shape = broadcast_shapes(DimsRef(a.node().type.shape).drop_back(2),
                                DimsRef(b.node().type.shape).drop_back(2));
  a = with_batch(a, shape);
  b = with_batch(b, shape);
  shape.append({a.size(a.rank() - 2), b.size(b.rank() - 1)});
  return append(a.graph(), {Op::Dot, {a.dtype(), std::move(shape)}, {a.id(), b.id()}});
}

Dims ConvSpec::encode() const {
  require(padding.size() == stride.size() && dilation.size() == stride.size(),
          "conv: the stride, the padding and the dilation must have one length");
  Dims ints{groups};
  for (const Dims* part : {&stride, &padding, &dilation}) ints.append(*part);
  return ints;
}

ConvSpec ConvSpec::decode(DimsRef ints) {
  require(ints.size() % 3 == 1, "conv: ", Listed{ints}, " is not a list of its attributes");
  const size_t rank = ints.size() / 3;
  return {Dims(ints.slice(1, rank)), Dims(ints.slice(1 + rank, rank)), Dims(ints.take_back(rank)),
          ints[0]};
}

Dims ConvSpec::output_shape(DimsRef input_shape, DimsRef weight_shape) const {
  const size_t rank = stride.size();
  require(input_shape.size() == rank + 2 && weight_shape.size() == rank + 2 &&
              padding.size() == rank && dilation.size() == rank,
          "conv: the input ", Listed{input_shape}, " and the weight ", Listed{weight_shape},
          " do not have ", rank, " spatial dimensions");
  require(groups > 0 && weight_shape[0] % groups == 0 && input_shape[1] % groups == 0 &&
              input_shape[1] / groups == weight_shape[1],
          "conv: the input ", Listed{input_shape}, " does not fit the weight ",
          Listed{weight_shape}, " in ", groups, " groups");
  constexpr int64_t kLimit = int64_t{1} << 31;  // so that nothing below overflows
  const auto is_positive = [](int64_t value) { return value > 0 && value < kLimit; };
  Dims shape{input_shape[0], weight_shape[0]};
  for (size_t dim = 0; dim < rank; ++dim) {
    const int64_t kernel = weight_shape[dim + 2];
    require(stride[dim] > 0 && is_positive(dilation[dim]) && is_positive(kernel) &&
                padding[dim] >= 0 && padding[dim] < kLimit,
            "conv: the stride, padding, dilation or kernel size of dimension ", dim + 2,
            " is out of range");
    const int64_t room = input_shape[dim + 2] + 2 * padding[dim] - dilation[dim] * (kernel - 1) - 1;
    require(room >= 0, "conv: the weight ", Listed{weight_shape},
            " is larger than the padded input ", Listed{input_shape});
    shape.push_back(room / stride[dim] + 1);
  }
  return shape;
}

Value conv(Value x, Value weight, const ConvSpec& spec) {
  return convolution(Op::Conv, x, weight, spec.output_shape(x.shape(), weight.shape()), spec);
}

Value conv_input_grad(Value grad, Value weight, DimsRef input_shape, const ConvSpec& spec) {
  return convolution(Op::ConvInputGrad, grad, weight, input_shape, spec);
}

Value conv_weight_grad(Value grad, Value x, DimsRef weight_shape, const ConvSpec& spec) {
  return convolution(Op::ConvWeightGrad, grad, x, weight_shape, spec);
}

AttentionInputs AttentionInputs::of(Value attention_or_grad) {
  const Value whole = attention_or_grad;
  invariant(whole.op() == Op::Attention || whole.op() == Op::AttentionGrad, info(whole.op()).name,
            " is not attention");
  const Dims& ints = whole.node().ints;
  AttentionInputs inputs{.scale = std::bit_cast<double>(ints[2]),
                         .dropout = std::bit_cast<double>(ints[3]),
                         .causal = ints[0] != 0};
  int next = whole.op() == Op::Attention ? 0 : 3;
  inputs.query = whole.operand(next++);
  inputs.key = whole.operand(next++);
  inputs.value = whole.operand(next++);
  if (ints[1] != 0) inputs.bias = whole.operand(next++);
  if (inputs.dropout > 0) inputs.seed = whole.operand(next);
  return inputs;
}

AttentionResult attention(const AttentionInputs& inputs) {
  const Value whole = append_attention(Op::Attention, {}, inputs);
  const Dims query = inputs.query.shape();
  return {result(whole, 0, {query[0], query[1], query[2], inputs.value.size(3)}),
          result(whole, 1, {query[0], query[1], query[2]})};
}

AttentionGrads attention_grad(Value grad, const AttentionInputs& inputs,
                              const AttentionResult& forward) {
  const Value whole =
      append_attention(Op::AttentionGrad, {grad, forward.output, forward.log_sum_exp}, inputs);
  return {result(whole, 0, inputs.query.shape()), result(whole, 1, inputs.key.shape()),
          result(whole, 2, inputs.value.shape())};
}

}  // namespace quickmatch
