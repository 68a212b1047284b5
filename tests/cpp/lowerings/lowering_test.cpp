// What all lowerings share: registration, guards on scalars, declining and type promotion.
#include <algorithm>
#include <bit>
#include <cmath>
#include <set>

#include "lowerings/fake_call.h"

namespace quickmatch::testing {
namespace {

using enum DType;
using lowering::Question;

bool guards_on_a_value(const FakeCall& call) {
  return std::ranges::any_of(
      call.guards, [](const Question& guard) { return guard.kind == Question::Kind::Value; });
}

bool has_op(const Graph& graph, Op op) {
  for (NodeId id = 0; id < graph.size(); ++id) {
    if (graph[id].op == op) return true;
  }
  return false;
}

TEST(LoweringRegistry, HasEachNameOnce) {
  std::set<std::string> names;
  for (const lowering::Lowering& each : lowering::lowerings()) {
    EXPECT_TRUE(names.insert(each.name).second) << each.name;
  }
  // These two are registered together.
  EXPECT_TRUE(names.contains("mm") && names.contains("bmm"));
}

TEST(ScalarGuards, AScalarIsAnInputOfTheGraph) {
  FakeCall call({f32({1, 2}), f32({10, 20}), 2.0});
  EXPECT_TRUE(is_close(call.run("add.Tensor")[0], f32({21, 42})));
  EXPECT_FALSE(guards_on_a_value(call));
  call.inputs.scalars[0] = std::bit_cast<int64_t>(3.0);
  EXPECT_TRUE(is_close(interpret(call.graph, call.inputs)[0], f32({31, 62})));
}

TEST(ScalarGuards, AComparisonGuardsOnItsOutcome) {
  FakeCall call({f32({1, 2}), f32({10, 20}), IntScalar{1}});
  EXPECT_TRUE(is_close(call.run("add.Tensor")[0], f32({11, 22})));
  EXPECT_EQ(call.guards, (std::vector<Question>{{Question::Kind::Equal, 0, -1, 1}}));
  EXPECT_FALSE(has_op(call.graph, Op::MulAdd));
}

TEST(ScalarGuards, ADoubleParameterGuardsOnItsValue) {
  FakeCall call({f32({3, -4}), 2.0, kNone, false, kNone});
  EXPECT_TRUE(is_close(call.run("linalg_vector_norm")[0], f32({}, {5})));
  EXPECT_TRUE(guards_on_a_value(call));
}

TEST(ScalarGuards, AnExponentIsCompiledInOnlyWhileItIsSteady) {
  for (const bool is_steady : {true, false}) {
    FakeCall call({f32({2, 3}), 4.0});
    call.scalars_are_steady = is_steady;
    EXPECT_TRUE(is_close(call.run("pow.Tensor_Scalar")[0], f32({16, 81})));
    EXPECT_EQ(has_op(call.graph, Op::Pow), !is_steady);
  }
}

TEST(ScalarGuards, ARangeGuardsOnItsLengthAndNotOnItsBounds) {
  FakeCall call({IntScalar{5}, IntScalar{8}, IntScalar{1}});
  call.out = I64;
  EXPECT_TRUE(is_close(call.run("arange.start_out")[0], i64({5, 6, 7})));
  for (const Question& guard : call.guards) {
    EXPECT_TRUE(guard.kind != Question::Kind::Value || guard.scalar == 2);
  }
  call.inputs.scalars = {40, 43, 1};
  EXPECT_TRUE(is_close(interpret(call.graph, call.inputs)[0], i64({40, 41, 42})));
}

TEST(Declining, GivesTheReason) {
  EXPECT_EQ(decline_reason("silu", {i64({1})}), "its lowering does not take i64");
  EXPECT_EQ(decline_reason("neg", {tensor(U32, {1}, {1})}), "its lowering does not take u32");
  EXPECT_EQ(decline_reason("dot", {f32({1}), f32({1})}), std::nullopt);
  EXPECT_EQ(decline_reason("mm", {counting({1, 1}), tensor(F64, {1, 1}, {1})}),
            "its operands have different element types");
  EXPECT_EQ(decline_reason("index.Tensor", {f32({1, 2}), Tensors{tensor(Bool, {2}, {1, 0})}}),
            "it indexes with a mask");
  EXPECT_EQ(decline_reason("pixel_shuffle", {counting({4, 0, 2}), 2}), "a tensor is empty");
  EXPECT_EQ(decline_reason("adaptive_max_pool2d", {counting({1, 3, 3}), Dims{2, 2}}),
            "the output size does not divide the input size");
}

TEST(Declining, HappensExactlyWhereAScalarLeavesItsTypesRange) {
  const auto declines = [](DType dtype, const FakeArgument& fill) {
    return decline_reason("fill_.Scalar", {tensor(dtype, {1}, {0}), fill}).has_value();
  };
  EXPECT_FALSE(declines(I8, IntScalar{127}));
  EXPECT_TRUE(declines(I8, IntScalar{128}));
  EXPECT_FALSE(declines(I8, IntScalar{-128}));
  EXPECT_TRUE(declines(I8, IntScalar{-129}));
  EXPECT_FALSE(declines(F16, 65504.0));
  EXPECT_TRUE(declines(F16, 65505.0));
  EXPECT_FALSE(declines(F16, -HUGE_VAL));
}

TEST(Declining, LeavesAnOutTensorOfAnotherTypeToEager) {
  FakeCall call({f32({-1})});
  call.out = F64;
  EXPECT_THROW(call.run("abs"), lowering::Declined);
}

TEST(Declining, IsNotWhatAMisfitOrABadSchemaThrows) {
  static_assert(!std::is_base_of_v<lowering::Declined, Error>);
  EXPECT_THROW(decline_reason("mul.Tensor", {f32({1, 2}), f32({1, 2, 3})}), Error);
  EXPECT_THROW(decline_reason("tril", {counting({2, 2}), Dims{0}}), InternalError);
}

DType product_dtype(const FakeArgument& a, const FakeArgument& b) {
  return run("mul.Tensor", {a, b}).type.dtype;
}

TEST(TypePromotion, TakesTheSmallestTypeThatHoldsBoth) {
  const std::vector<std::array<DType, 3>> cases = {{Bool, U8, U8},   {U8, I8, I16},
                                                   {I32, I64, I64},  {I64, F16, F16},
                                                   {F16, BF16, F32}, {F32, F64, F64}};
  for (const auto& [a, b, result] : cases) {
    EXPECT_EQ(product_dtype(tensor(a, {1}, {1}), tensor(b, {1}, {1})), result);
    EXPECT_EQ(product_dtype(tensor(b, {1}, {1}), tensor(a, {1}, {1})), result);
  }
}

TEST(TypePromotion, NumbersAndZeroDimTensorsCountOnlyInAHigherCategory) {
  EXPECT_EQ(product_dtype(tensor(F16, {1}, {1}), tensor(F64, {}, {1})), F16);
  EXPECT_EQ(product_dtype(tensor(I32, {1}, {1}), tensor(F64, {}, {1})), F64);
  EXPECT_EQ(product_dtype(tensor(U8, {1}, {1}), IntScalar{2}), U8);
  EXPECT_EQ(product_dtype(tensor(Bool, {1}, {1}), IntScalar{2}), I64);
  EXPECT_EQ(product_dtype(i64({1}), 2.0), F32);
}

TEST(TypePromotion, IntegersBecomeTheDefaultFloatTypeWhereTheResultIsReal) {
  FakeCall call({i64({4, 9})});
  call.default_dtype = F64;
  EXPECT_TRUE(is_close(call.run("sqrt")[0], tensor(F64, {2}, {2, 3})));
}

TEST(TypePromotion, SixteenBitFloatsComputeInF32) {
  // In f16, 300 * 300 is infinite.
  const Array x = tensor(F16, {2}, {300, 400});
  EXPECT_TRUE(
      is_close(run("linalg_vector_norm", {x, 2.0, kNone, false, kNone}), tensor(F16, {}, {500})));
}

}  // namespace
}  // namespace quickmatch::testing
