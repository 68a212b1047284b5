// The lowerings of src/lowerings/tensor, on values whose results can be worked out by hand.
#include <cmath>
#include <numeric>

#include "backend/backend.h"
#include "lowerings/fake_call.h"

namespace quickmatch::testing {
namespace {

using enum DType;
using namespace std::string_literals;

constexpr double kInf = std::numeric_limits<double>::infinity();
constexpr double kNaN = std::numeric_limits<double>::quiet_NaN();

TEST(UnaryLowerings, AgreeWithTheCLibrary) {
  const std::vector<std::pair<const char*, double (*)(double)>> functions = {
      {"acos", std::acos},   {"acosh", std::acosh}, {"asin", std::asin},  {"asinh", std::asinh},
      {"atan", std::atan},   {"atanh", std::atanh}, {"cosh", std::cosh},  {"exp2", std::exp2},
      {"log10", std::log10}, {"log2", std::log2},   {"round", std::rint}, {"sinh", std::sinh}};
  const Array x = f32({-kInf, -85, -2.5, -1, -0.25, 0, 0.5, 1, 1.5, 85, 1e20, kInf, kNaN});
  for (const auto& [name, function] : functions) {
    Numbers expected = x.numbers();
    for (double& each : expected) each = function(each);
    EXPECT_TRUE(is_close(run(name, {x}), f32(expected))) << name;
  }
}

TEST(UnaryLowerings, NanToNumDefaultsToTheLargestFiniteValues) {
  EXPECT_TRUE(
      is_close(run("nan_to_num", {tensor(F16, {4}, {kNaN, kInf, -kInf, 2}), 7.0, kNone, kNone}),
               tensor(F16, {4}, {7, 65504, -65504, 2})));
}

TEST(BinaryLowerings, DivisionRoundsAsAsked) {
  const Array a = i64({7, -7, 7, -7});
  const Array b = i64({2, 2, -2, -2});
  EXPECT_TRUE(is_close(run("div.Tensor", {a, b}), f32({3.5, -3.5, -3.5, 3.5})));
  EXPECT_TRUE(is_close(run("div.Tensor_mode", {a, b, "trunc"s}), i64({3, -3, -3, 3})));
  EXPECT_TRUE(is_close(run("div.Tensor_mode", {a, b, "floor"s}), i64({3, -4, -4, 3})));
  EXPECT_TRUE(is_close(run("fmod.Tensor", {a, b}), i64({1, -1, 1, -1})));
  EXPECT_TRUE(is_close(run("remainder.Tensor", {a, b}), i64({1, 1, -1, -1})));
  EXPECT_THROW(run("floor_divide", {a, i64({1, 1, 0, 1})}), CheckFailed);
}

TEST(BinaryLowerings, MaximumPropagatesNaNAndFmaxIgnoresIt) {
  const FakeArguments pair = {f32({1, kNaN, 5}), f32({kNaN, 2, 3})};
  EXPECT_TRUE(is_close(run("maximum", pair), f32({kNaN, kNaN, 5})));
  EXPECT_TRUE(is_close(run("fmax", pair), f32({1, 2, 5})));
}

TEST(BinaryLowerings, HypotDoesNotOverflowOnTheWay) {
  EXPECT_TRUE(is_close(run("hypot", {f32({3e30, 0}), f32({4e30, 0})}), f32({5e30, 0})));
}

TEST(BinaryLowerings, IntegerPowersAreExact) {
  EXPECT_EQ(run("pow.Tensor_Tensor", {i64({3, -1, 2}), i64({39, -3, -1})}).words,
            (std::vector<int64_t>{4052555153018976267, -1, 0}));
}

TEST(ReductionLowerings, SumWidensIntegersAndWrapsDimensions) {
  const Array x = tensor(U8, {2, 2}, {200, 100, 1, 2});
  EXPECT_TRUE(is_close(run("sum.dim_IntList", {x, Dims{-1}, false, kNone}), i64({300, 3})));
  EXPECT_TRUE(
      is_close(run("sum.dim_IntList", {x, kNone, true, kNone}), tensor(I64, {1, 1}, {303})));
  EXPECT_TRUE(decline_reason("sum.dim_IntList", {x, Dims{2}, false, kNone}));
  EXPECT_TRUE(decline_reason("sum.dim_IntList", {x, Dims{1, -1}, false, kNone}));
}

TEST(ReductionLowerings, MaxGivesTheFirstIndexAndPrefersNaN) {
  const auto results = run_all("max.dim", {f32({2, 3}, {1, 4, 4, 9, kNaN, 0}), 1, false});
  EXPECT_TRUE(is_close(results[0], f32({4, kNaN})));
  EXPECT_TRUE(is_close(results[1], i64({1, 1})));
}

TEST(ReductionLowerings, VarianceAppliesItsCorrection) {
  const Array x = f32({1, 2, 3, 6});
  EXPECT_TRUE(is_close(run("var.correction", {x, kNone, kNone, false}), f32({}, {14.0 / 3})));
  EXPECT_TRUE(is_close(run("var.correction", {x, kNone, 0.0, false}), f32({}, {3.5})));
}

TEST(ReductionLowerings, ScansAndSoftmax) {
  EXPECT_TRUE(is_close(run("cumprod", {counting({4}), 0, kNone}), f32({1, 2, 6, 24})));
  EXPECT_TRUE(is_close(run("_softmax", {f32({1000, 1000, -kInf}), 0, false}), f32({0.5, 0.5, 0})));
}

TEST(IndexingLowerings, NegativeIndicesWrapAndOthersAreChecked) {
  const Array x = counting({3, 2});
  EXPECT_TRUE(is_close(run("index.Tensor", {x, Tensors{i64({-1, 0})}}), f32({2, 2}, {5, 6, 1, 2})));
  EXPECT_THROW(run("index.Tensor", {x, Tensors{i64({3})}}), CheckFailed);
  EXPECT_THROW(run("index_select", {x, 0, i64({-1})}), CheckFailed);
}

TEST(IndexingLowerings, ScattersCombineRepeatedIndices) {
  const Array x = f32({10, 20, 30});
  const Array index = i64({2, 0, 2});
  EXPECT_TRUE(is_close(run("scatter_add", {x, 0, index, counting({3})}), f32({12, 20, 34})));
  EXPECT_TRUE(is_close(run("scatter_reduce.two", {x, 0, index, f32({1, 5, 3}), "mean"s, false}),
                       f32({5, 20, 2})));
}

TEST(IndexingLowerings, MaskedScatterTakesItsSourceInOrder) {
  const Array mask = tensor(Bool, {3}, {1, 0, 1});
  EXPECT_TRUE(is_close(run("masked_scatter_", {counting({3}), mask, f32({7, 8})}), f32({7, 2, 8})));
  EXPECT_THROW(run("masked_scatter_", {counting({3}), mask, f32({7})}), CheckFailed);
}

TEST(MovementLowerings, RearrangeElements) {
  const Array x = counting({2, 2});
  EXPECT_TRUE(is_close(run("roll", {counting({4}), Dims{-5}, Dims{0}}), f32({2, 3, 4, 1})));
  EXPECT_TRUE(is_close(run("flip", {x, Dims{1}}), f32({2, 2}, {2, 1, 4, 3})));
  EXPECT_TRUE(is_close(run("triu", {x, 0}), f32({2, 2}, {1, 2, 0, 4})));
  EXPECT_TRUE(is_close(run("repeat", {f32({1, 2}), Dims{1, 2}}), f32({1, 4}, {1, 2, 1, 2})));
  EXPECT_TRUE(
      is_close(run("cat", {Tensors{i64({1}), counting({0}), f32({2.5})}, 0}), f32({1, 2.5})));
}

TEST(FactoryLowerings, LinspaceAndEye) {
  EXPECT_TRUE(is_close(run("linspace.out", {-1.0, 2.0, 4}), f32({-1, 0, 1, 2})));
  EXPECT_TRUE(is_close(run("eye.m_out", {2, 3}), f32({2, 3}, {1, 0, 0, 0, 1, 0})));
}

TEST(MatmulLowerings, AddmmScalesBothTermsAndABetaOfZeroDropsNaN) {
  const Array x = counting({2, 2});
  EXPECT_TRUE(
      is_close(run("addmm", {f32({1, 2}), x, x, 10.0, 2.0}), f32({2, 2}, {24, 40, 40, 64})));
  EXPECT_TRUE(is_close(run("addmm", {f32({kNaN}), x, x, 0.0, 1.0}), f32({2, 2}, {7, 10, 15, 22})));
}

TEST(MatmulLowerings, ConvolutionAndItsTranspose) {
  const auto convolve = [](bool transposed, int64_t output_padding) {
    return FakeArguments{counting({1, 1, 3}),
                         f32({1, 1, 2}, {1, 10}),
                         f32({0.5}),
                         Dims{1},
                         Dims{0},
                         Dims{transposed ? 2 : 1},
                         transposed,
                         Dims{output_padding},
                         1};
  };
  EXPECT_TRUE(is_close(run("convolution", convolve(false, 0)), f32({1, 1, 2}, {21.5, 32.5})));
  EXPECT_TRUE(is_close(run("convolution", convolve(true, 0)),
                       f32({1, 1, 5}, {1.5, 2.5, 13.5, 20.5, 30.5})));
  EXPECT_EQ(decline_reason("convolution", convolve(true, 1)),
            "its output padding is not less than its stride");
}

TEST(RandomLowerings, DrawsDependOnTheKeyAloneAndStayInRange) {
  const auto draw = [](int64_t key) {
    FakeCall call({counting({2000}), 2.0, 4.0});
    call.key = key;
    return call.run("uniform_")[0].numbers();
  };
  const Numbers drawn = draw(1);
  EXPECT_EQ(drawn, draw(1));
  EXPECT_NE(drawn, draw(2));
  EXPECT_GE(std::ranges::min(drawn), 2);
  EXPECT_LT(std::ranges::max(drawn), 4);
  EXPECT_NEAR(std::reduce(drawn.begin(), drawn.end()) / 2000, 3, 0.05);  // 4 standard errors
}

}  // namespace
}  // namespace quickmatch::testing
