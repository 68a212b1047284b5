// The builder, and with it the interpreter, against values worked out by hand.
#include <gmock/gmock.h>

#include <cmath>

#include "harness/interpreter.h"
#include "support/errors.h"

namespace quickmatch::testing {
namespace {

using ::testing::DoubleNear;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::ThrowsMessage;

class Builder : public ::testing::Test {
 protected:
  // 0, 1, 2, ... in row-major order.
  Value counting(DimsRef shape, DType dtype = DType::F32) {
    return reshape(iota(graph, {product(shape)}, 0, dtype), shape);
  }

  std::vector<double> numbers(Value x) {
    graph.outputs = {x.id()};
    return interpret(graph)[0].numbers();
  }

  double rounded(DType dtype, Literal value) {
    return constant(graph, dtype, value).node().number();
  }

  Graph graph;
};

TEST_F(Builder, ConstantsRoundOrWrapToTheirType) {
  EXPECT_EQ(rounded(DType::U8, -1), 255);
  EXPECT_EQ(rounded(DType::I8, 200), -56);
  EXPECT_EQ(rounded(DType::I16, -INFINITY), -32768);
  EXPECT_EQ(rounded(DType::U64, INFINITY), 0x1p64);
  EXPECT_EQ(rounded(DType::Bool, 0.5), 1);
  EXPECT_EQ(rounded(DType::BF16, 257), 256);
  EXPECT_EQ(rounded(DType::BF16, 259), 260);
  EXPECT_EQ(rounded(DType::F16, 65519), 65504);
  EXPECT_EQ(rounded(DType::F16, 65520), INFINITY);
  EXPECT_EQ(rounded(DType::F16, 0x1.8p-24), 0x1p-23);
}

TEST_F(Builder, ShapesBroadcastButSplatsStayAtRankZero) {
  const Value x = counting({2, 1});
  EXPECT_THAT(numbers(x * 10 + counting({3})), ElementsAre(0, 1, 2, 10, 11, 12));
  EXPECT_EQ((x + full(graph, x.type(), 1)).operand(1).op(), Op::Constant);
  EXPECT_EQ(splat_source(exp(full(graph, x.type(), 1))).op(), Op::Exp);
}

TEST_F(Builder, ViewsFoldIntoOne) {
  const Value x = parameter(graph, 0, {DType::F32, {2, 3, 4}});
  EXPECT_TRUE(permute(permute(x, {1, 2, 0}), {2, 0, 1}).same_as(x));
  const Value row = slice(transpose(x, 0, 2), 1, 2, 1);
  EXPECT_TRUE(row.operand(0).same_as(x));
  EXPECT_THAT(row.node().ints, ElementsAre(8, 1, 0, 12));
}

TEST_F(Builder, MovesElements) {
  const Value x = counting({2, 3});
  EXPECT_THAT(numbers(transpose(x, 0, 1)), ElementsAre(0, 3, 1, 4, 2, 5));
  EXPECT_THAT(numbers(slice(x, 1, 2, 2, -2)), ElementsAre(2, 0, 5, 3));
  EXPECT_THAT(numbers(reverse(x, {0})), ElementsAre(3, 4, 5, 0, 1, 2));
  EXPECT_THAT(numbers(unfold(counting({7}), 0, 2, 3, 2)), ElementsAre(0, 2, 3, 5));
  EXPECT_THAT(numbers(concat({x, slice(x, 1, 0, 0), counting({2, 1})}, 1)),
              ElementsAre(0, 1, 2, 0, 3, 4, 5, 1));
  EXPECT_THAT(numbers(bitcast(constant(graph, DType::F32, 1), {DType::U16, {2}})),
              ElementsAre(0, 0x3f80));
}

TEST_F(Builder, PadsAndCrops) {
  EXPECT_THAT(numbers(pad(counting({2, 3}), {0, -1}, {1, 1}, 9)),
              ElementsAre(1, 2, 9, 4, 5, 9, 9, 9, 9));
  EXPECT_THAT(numbers(pad(counting({2}), {-3}, {3}, 9)), ElementsAre(9, 9));
  EXPECT_THAT(numbers(pad(counting({0}), {1}, {0}, 9)), ElementsAre(9));
}

TEST_F(Builder, IndicesAreClamped) {
  const Value rows = counting({3}, DType::I64) * 4 - 3;
  EXPECT_THAT(numbers(gather(counting({3, 2}), {rows})), ElementsAre(0, 1, 2, 3, 4, 5));
  EXPECT_THAT(numbers(scatter(counting({2}), {rows}, counting({3}) + 10, Combiner::Add)),
              ElementsAre(10, 24));
  EXPECT_THAT(numbers(scatter(counting({2}), {rows}, counting({3}) + 10, Combiner::Replace)),
              ElementsAre(10, 12));
}

TEST_F(Builder, ReducesAndScans) {
  const Value x = counting({2, 2, 2});
  EXPECT_THAT(sum(x, {2, 0}, true).shape(), ElementsAre(1, 2, 1));
  EXPECT_THAT(numbers(sum(x, {2, 0})), ElementsAre(10, 18));
  EXPECT_THAT(numbers(scan(x, Combiner::Add, 1)), ElementsAre(0, 1, 2, 4, 4, 5, 10, 12));
  EXPECT_THAT(numbers(reduce(counting({0}) > 0, Combiner::Max, {0})), ElementsAre(0));
}

TEST_F(Builder, Contracts) {
  EXPECT_THAT(numbers(dot(counting({2, 1, 2}), counting({2, 2}))), ElementsAre(2, 3, 6, 11));
  const ConvSpec spec{{2}, {1}, {1}};
  const Value x = counting({1, 1, 4});
  const Value weight = counting({1, 1, 3}) + 1;
  const Value grad = counting({1, 1, 2}) + 1;
  EXPECT_THAT(numbers(conv(x, weight, spec)), ElementsAre(3, 14));
  EXPECT_THAT(numbers(conv_input_grad(grad, weight, x.shape(), spec)), ElementsAre(2, 5, 4, 6));
  EXPECT_THAT(numbers(conv_weight_grad(grad, x, weight.shape(), spec)), ElementsAre(2, 4, 7));
}

TEST_F(Builder, CausalAttentionAveragesTheValuesSoFar) {
  const Value zeros = full(graph, {DType::F64, {1, 1, 3, 1}}, 0);
  const auto [output, log_sum_exp] =
      attention({zeros, zeros, counting({1, 1, 3, 1}, DType::F64), {}, {}, 1, 0, true});
  const auto near = [](double value) { return DoubleNear(value, 1e-12); };
  EXPECT_THAT(numbers(output), ElementsAre(near(0), near(0.5), near(1)));
  EXPECT_THAT(numbers(log_sum_exp), ElementsAre(near(0), near(std::log(2)), near(std::log(3))));
}

TEST_F(Builder, AttentionGradientsMatchFiniteDifferences) {
  const auto wavy = [&](DimsRef shape, double rate) {
    return sin(counting(shape, DType::F64) * rate);
  };
  const AttentionInputs inputs{wavy({1, 2, 3, 2}, 1),
                               wavy({1, 1, 4, 2}, 2),
                               wavy({1, 1, 4, 3}, 3),
                               wavy({3, 4}, 4),
                               constant(graph, DType::I64, 5),
                               0.7,
                               0.3,
                               true};
  const Value grad = wavy({1, 2, 3, 3}, 5);
  const AttentionGrads grads = attention_grad(grad, inputs, attention(inputs));
  for (const auto& [input, expected] : {std::pair{&AttentionInputs::query, grads.query},
                                        std::pair{&AttentionInputs::key, grads.key},
                                        std::pair{&AttentionInputs::value, grads.value}}) {
    const Value direction = wavy(expected.shape(), 6);
    const auto loss_at = [&, input = input](double step) {
      AttentionInputs moved = inputs;
      moved.*input = inputs.*input + direction * step;
      return numbers(sum(attention(moved).output * grad, {0, 1, 2, 3}))[0];
    };
    EXPECT_NEAR(numbers(sum(expected * direction, {0, 1, 2, 3}))[0],
                (loss_at(1e-5) - loss_at(-1e-5)) / 2e-5, 1e-8);
  }
}

TEST_F(Builder, RandomBitsAreThreefry) {
  EXPECT_EQ(numbers(random_bits(constant(graph, DType::I64, 0), {2}))[0], 0x9d1c5ec6);
}

TEST_F(Builder, AMisfitNamesItself) {
  const Value x = counting({2, 3});
  EXPECT_THAT([&] { x + counting({2}); }, ThrowsMessage<Error>(HasSubstr("[2,3] and [2]")));
  EXPECT_THAT([&] { x + convert(x, DType::F64); },
              ThrowsMessage<Error>(HasSubstr("f32[2,3], f64[2,3]")));
  EXPECT_THAT([&] { reshape(x, {7}); }, ThrowsMessage<Error>(HasSubstr("reshape f32[2,3] to [7]")));
  EXPECT_THAT([&] { permute(x, {0, 0}); }, ThrowsMessage<Error>(HasSubstr("by [0,0]")));
  EXPECT_THAT([&] { slice(x, 1, 2, 2); }, ThrowsMessage<Error>(HasSubstr("outside 3")));
  EXPECT_THAT([&] { sum(x, {2}); }, ThrowsMessage<Error>(HasSubstr("dimensions")));
  EXPECT_THAT([&] { where(x > 0, 1, 0); }, ThrowsMessage<Error>(HasSubstr("no element type")));
}

TEST(Type, PrintsItsElementTypeAndShape) {
  EXPECT_EQ(join_text(Type{DType::BF16, {2, 3}}), "bf16[2,3]");
  EXPECT_EQ(join_text(Type{DType::Bool, {}}), "bool[]");
}

}  // namespace
}  // namespace quickmatch::testing
