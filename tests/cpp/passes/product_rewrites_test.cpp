// The passes that change how much a product computes.
#include <gtest/gtest.h>

#include "harness/interpreter.h"
#include "ir/text.h"
#include "passes/accumulate_slices.h"
#include "passes/dead_code.h"
#include "passes/narrow_to_demand.h"
#include "passes/pipeline.h"
#include "passes/stack_summed_products.h"

namespace quickmatch::testing {
namespace {

class ProductRewrites : public ::testing::Test {
 protected:
  // Small integers, so that sums are exact in any order.
  Value input(Dims shape) {
    const Type type{DType::F64, std::move(shape)};
    std::vector<double> numbers(type.elements());
    for (double& number : numbers)
      number = static_cast<double>((seed_ = seed_ * 75 % 65537) % 5) - 2;
    inputs_.arguments.push_back(Array::of(type, numbers));
    return parameter(graph_, std::ssize(inputs_.arguments) - 1, type);
  }

  // Checks that the pass keeps the outputs' values, and gives the shapes of the nodes with `op`.
  std::vector<Dims> shapes_after(Graph (*pass)(Graph), Values outputs, Op op = Op::Dot) {
    for (const Value output : outputs) graph_.outputs.push_back(output.id());
    Graph graph = remove_dead_code(graph_);
    run_pass("under test", pass, graph);
    const std::vector<Array> expected = interpret(graph_, inputs_);
    const std::vector<Array> actual = interpret(graph, inputs_);
    for (size_t index = 0; index < expected.size(); ++index) {
      EXPECT_EQ(actual[index].type, expected[index].type);
      EXPECT_EQ(actual[index].numbers(), expected[index].numbers()) << print(graph);
    }
    std::vector<Dims> shapes;
    for (NodeId id = 0; id < graph.size(); ++id) {
      if (graph[id].op == op) shapes.push_back(graph[graph[id].operands[0]].type.shape);
    }
    return shapes;
  }

  AttentionResult causal_attention() {
    return attention(
        {input({2, 4, 6, 3}), input({2, 2, 6, 3}), input({2, 2, 6, 3}), {}, {}, 0.5, 0, true});
  }

  Graph graph_;
  Inputs inputs_;
  int64_t seed_ = 1;
};

using Shapes = std::vector<Dims>;

TEST_F(ProductRewrites, OnlyTheLastTokenGoesThroughTheHead) {
  const Value hidden = reshape(dot(input({24, 5}), input({5, 6})), {3, 8, 6});
  const Value normed = hidden - sum(hidden, {2}, true);
  const Value logits = reshape(dot(reshape(normed, {24, 6}), input({6, 7})), {3, 8, 7});
  EXPECT_EQ(shapes_after(narrow_to_demand, {slice(logits, 1, 7, 1)}), (Shapes{{3, 5}, {3, 6}}));
}

TEST_F(ProductRewrites, TwoSlicesShareOneHull) {
  const Value product = dot(input({20, 5}), input({5, 6}));
  const Value first = slice(product, 0, 2, 2, 4);
  EXPECT_EQ(shapes_after(narrow_to_demand, {first, reverse(slice(product, 0, 8, 2, 2), {0})}),
            (Shapes{{5, 5}}));
}

TEST_F(ProductRewrites, AProductThatIsAlsoReadWholeStaysWhole) {
  const Value product = dot(input({20, 5}), input({5, 6}));
  EXPECT_EQ(shapes_after(narrow_to_demand, {slice(product, 0, 2, 1), -product}), (Shapes{{20, 5}}));
}

TEST_F(ProductRewrites, OneCausalQuerySeesOnlyItsKeys) {
  const Value row = slice(causal_attention().output, 2, 3, 1);
  EXPECT_EQ(shapes_after(narrow_to_demand, {row}, Op::Attention), (Shapes{{2, 4, 1, 3}}));
}

TEST_F(ProductRewrites, AttentionStaysWholeForItsGradient) {
  const auto [output, log_sum_exp] = causal_attention();
  EXPECT_EQ(shapes_after(narrow_to_demand, {slice(output, 2, 3, 1), log_sum_exp}, Op::Attention),
            (Shapes{{2, 4, 6, 3}}));
}

TEST_F(ProductRewrites, SeveralCausalQueriesKeepTheirPlaces) {
  const Value rows = slice(causal_attention().output, 2, 3, 2);
  EXPECT_EQ(shapes_after(narrow_to_demand, {rows}, Op::Attention), (Shapes{{2, 4, 6, 3}}));
}

TEST_F(ProductRewrites, GradientsOverTimeStepsBecomeOneProduct) {
  Value total = dot(input({12, 2}), input({2, 10}));
  for (int step = 0; step < 3; ++step)
    total = total + transpose(dot(input({10, 3}), input({3, 12})), 0, 1);
  EXPECT_EQ(shapes_after(stack_summed_products, {total}), (Shapes{{12, 11}}));
}

TEST_F(ProductRewrites, DeepProductsAreNotCopiedTogether) {
  const Value first = dot(input({4, 9}), input({9, 4}));
  const Value total = first + dot(input({4, 9}), input({9, 4}));
  EXPECT_EQ(shapes_after(stack_summed_products, {total}), (Shapes{{4, 9}, {4, 9}}));
}

TEST_F(ProductRewrites, ATermWithAnotherUseIsNotComputedTwice) {
  const Value first = dot(input({12, 2}), input({2, 10}));
  const Value total = first + dot(input({12, 2}), input({2, 10}));
  EXPECT_EQ(shapes_after(stack_summed_products, {total, first}), (Shapes{{12, 2}, {12, 2}}));
}

Value padded_row(Value row, int64_t index) {
  const Value zeros = full(row.graph(), {row.dtype(), {64, 64}}, 0);
  return update(zeros, row, {{64}, {1}, 64 * index});
}

TEST_F(ProductRewrites, AddsPaddedSlicesWhereTheyBelong) {
  Value total = padded_row(input({64}), 0);
  for (const int64_t index : {1, 2, 1}) total = total + padded_row(input({64}), index);
  // The first of these turns the first slice's -0.0 into 0.0.
  EXPECT_EQ(shapes_after(accumulate_slices, {total}, Op::Add), std::vector<Dims>(4, {64}));
}

TEST_F(ProductRewrites, AddsWholeArraysWhileTheyMayHoldNegativeZeros) {
  Value total = input({64, 64});
  for (const int64_t index : {1, 1}) total = total + padded_row(input({64}), index);
  EXPECT_EQ(shapes_after(accumulate_slices, {total}, Op::Add), std::vector<Dims>(2, {64, 64}));
}

}  // namespace
}  // namespace quickmatch::testing
