// The lowerings of src/lowerings/nn, on values whose results can be worked out by hand. Backward
// lowerings are compared with finite differences of their forward ones.
#include <cmath>
#include <functional>

#include "backend/backend.h"
#include "lowerings/fake_call.h"

namespace quickmatch::testing {
namespace {

using enum DType;
using namespace std::string_literals;

// Distinct f64 values in (-2, 2).
Array irregular(const Dims& shape, double phase = 0) {
  Numbers numbers = counting(shape).numbers();
  for (double& each : numbers) each = 2 * std::sin(each * each + phase);
  return tensor(F64, shape, numbers);
}

// backward(grad, x) must be the gradient of sum(grad * forward(x)).
void expect_gradient(const Dims& shape, const std::function<Array(const Array&)>& forward,
                     const std::function<Array(const Array&, const Array&)>& backward) {
  constexpr double kDelta = 1e-6;
  const Array x = irregular(shape);
  const Array grad = irregular(forward(x).type.shape, 1);
  Numbers slopes(x.size());
  for (int64_t index = 0; index < x.size(); ++index) {
    for (const double delta : {kDelta, -kDelta}) {
      Numbers moved = x.numbers();
      moved[index] += delta;
      const Array y = forward(tensor(F64, shape, moved));
      for (int64_t at = 0; at < y.size(); ++at) {
        slopes[index] += grad.number(at) * y.number(at) / (2 * delta);
      }
    }
  }
  EXPECT_TRUE(is_close(backward(grad, x), tensor(F64, shape, slopes)));
}

// For a pair such as f(x, options...) and f_backward(grad, x, options...).
void expect_gradient(const std::string& name, const Dims& shape, const FakeArguments& options) {
  SCOPED_TRACE(name);
  const auto with_options = [&](FakeArguments tensors) {
    tensors.insert(tensors.end(), options.begin(), options.end());
    return tensors;
  };
  expect_gradient(
      shape, [&](const Array& x) { return run(name, with_options({x})); },
      [&](const Array& grad, const Array& x) {
        return run(name + "_backward", with_options({grad, x}));
      });
}

TEST(ActivationLowerings, HaveTheirKnownValues) {
  const Array x = f32({-1, 0, 2});
  EXPECT_TRUE(is_close(run("silu", {x}), f32({-0.268941, 0, 1.761594})));
  EXPECT_TRUE(is_close(run("gelu", {x, "none"s}), f32({-0.158655, 0, 1.954500})));
  EXPECT_TRUE(is_close(run("gelu", {x, "tanh"s}), f32({-0.158808, 0, 1.954598})));
  EXPECT_TRUE(is_close(run("hardswish", {x}), f32({-1.0 / 3, 0, 5.0 / 3})));
  EXPECT_TRUE(is_close(run("softshrink", {x, 0.5}), f32({-0.5, 0, 1.5})));
}

TEST(ActivationLowerings, HaveTheRightGradients) {
  for (const char* name : {"silu", "mish", "hardswish", "hardsigmoid"})
    expect_gradient(name, {6}, {});
  expect_gradient("gelu", {6}, {"none"s});
  expect_gradient("gelu", {6}, {"tanh"s});
  expect_gradient("glu", {2, 4}, {-1});
  expect_gradient("softplus", {6}, {2.0, 3.0});
  expect_gradient("leaky_relu", {6}, {0.1, false});
}

TEST(LstmCellLowerings, AppliesTheGatesInPyTorchsOrder) {
  // The input gate is 1/2, the forget gate 3/4, the candidate 3/5 and the output gate 1/4.
  const Array gates = f32({1, 4}, {0, std::log(3), std::log(2), -std::log(3)});
  const auto results = run_all("_thnn_fused_lstm_cell",
                               {gates, f32({1, 4}, {0, 0, 0, 0}), f32({1, 1}, {2}), kNone, kNone});
  EXPECT_TRUE(is_close(results[0], f32({1, 1}, {std::tanh(1.8) / 4})));
  EXPECT_TRUE(is_close(results[1], f32({1, 1}, {1.8})));
}

TEST(LstmCellLowerings, HasTheRightGradient) {
  const Array cell = irregular({1, 2}, 2);
  const auto forward = [&](const Array& gates) {
    return run_all("_thnn_fused_lstm_cell", {gates, irregular({1, 8}, 3), cell, kNone, kNone});
  };
  expect_gradient(
      {1, 8}, [&](const Array& gates) { return forward(gates)[0]; },
      [&](const Array& grad, const Array& gates) {
        const auto saved = forward(gates);
        return run("_thnn_fused_lstm_cell_backward_impl",
                   {grad, kNone, cell, saved[1], saved[2], false});
      });
}

TEST(LossLowerings, NllLossWeighsClassesAndSkipsTheIgnoredOne) {
  const auto loss = [](const Array& target) {
    return run_all("nll_loss_forward", {counting({3, 2}), target, f32({1, 3}), /*mean*/ 1, -100});
  };
  const auto results = loss(i64({1, -100, 0}));
  EXPECT_TRUE(is_close(results[0], f32({}, {-(2 * 3 + 5 * 1) / 4.0})));
  EXPECT_TRUE(is_close(results[1], f32({}, {4})));
  EXPECT_THROW(loss(i64({1, 2, 0})), CheckFailed);
}

TEST(LossLowerings, RegressionLossesAndTheirGradients) {
  EXPECT_TRUE(is_close(run("huber_loss", {f32({1, -5}), f32({0, 0}), 0, 2.0}), f32({0.5, 8})));
  const Array target = irregular({5}, 2);
  expect_gradient("mse_loss", {5}, {target, 1});
  expect_gradient("huber_loss", {5}, {target, 2, 0.7});
  expect_gradient("smooth_l1_loss", {5}, {target, 0, 0.7});
}

TEST(NormalizationLowerings, LayerNormAndItsGradient) {
  EXPECT_TRUE(
      is_close(run("native_layer_norm", {f32({1, 5}), Dims{2}, f32({2, 3}), f32({10, 10}), 0.0}),
               f32({8, 13})));
  const Array weight = irregular({3}, 2);
  const auto forward = [&](const Array& x) {
    return run_all("native_layer_norm", {x, Dims{3}, weight, kNone, 0.1});
  };
  expect_gradient(
      {2, 3}, [&](const Array& x) { return forward(x)[0]; },
      [&](const Array& grad, const Array& x) {
        const auto saved = forward(x);
        return run("native_layer_norm_backward",
                   {grad, x, Dims{3}, saved[1], saved[2], weight, kNone, Dims{1, 0, 0}});
      });
}

TEST(NormalizationLowerings, BatchNormUpdatesItsRunningStatistics) {
  FakeCall call({f32({2, 1}, {1, 5}), kNone, kNone, f32({1}), f32({4}), true, 0.25, 0.0});
  EXPECT_TRUE(is_close(call.run("native_batch_norm")[0], f32({2, 1}, {-1, 1})));
  EXPECT_TRUE(is_close(call.written(1), f32({0.75 * 1 + 0.25 * 3})));
  EXPECT_TRUE(is_close(call.written(2), f32({0.75 * 4 + 0.25 * 8})));  // the unbiased variance
}

TEST(PoolingLowerings, MaxPoolGivesTheFirstMaximumAndItsGradientGoesThere) {
  const Array x = f32({1, 2, 3}, {1, 7, 2, 7, 0, 9});
  const auto results =
      run_all("max_pool2d_with_indices", {x, Dims{2}, Dims{1}, Dims{0}, Dims{1}, false});
  EXPECT_TRUE(is_close(results[0], f32({1, 1, 2}, {7, 9})));
  EXPECT_TRUE(is_close(results[1], tensor(I64, {1, 1, 2}, {1, 5})));
  EXPECT_TRUE(
      is_close(run("max_pool2d_with_indices_backward",
                   {counting({1, 1, 2}), x, Dims{2}, Dims{1}, Dims{0}, Dims{1}, false, results[1]}),
               f32({1, 2, 3}, {0, 1, 0, 0, 0, 2})));
}

TEST(PoolingLowerings, AveragePoolCountsPaddingAsAsked) {
  for (const bool counts_padding : {false, true}) {
    const double divisor = counts_padding ? 9 : 4;
    EXPECT_TRUE(is_close(run("avg_pool2d", {counting({1, 2, 2}), Dims{3}, Dims{2}, Dims{1}, false,
                                            counts_padding, kNone}),
                         f32({1, 1, 1}, {10 / divisor})));
    expect_gradient("avg_pool2d", {1, 4, 3},
                    {Dims{3}, Dims{2}, Dims{1}, true, counts_padding, kNone});
  }
}

TEST(PaddingLowerings, ReflectReplicateAndCrop) {
  const Array x = counting({1, 3});
  EXPECT_TRUE(is_close(run("reflection_pad1d", {x, Dims{2, 1}}), f32({1, 6}, {3, 2, 1, 2, 3, 2})));
  EXPECT_TRUE(is_close(run("replication_pad1d", {x, Dims{-1, 2}}), f32({1, 4}, {2, 3, 3, 3})));
  expect_gradient("reflection_pad2d", {1, 3, 3}, {Dims{2, 1, -1, 2}});
  expect_gradient("replication_pad1d", {2, 3}, {Dims{2, 1}});
}

TEST(ResamplingLowerings, InterpolateAndPoolAdaptively) {
  const Array x = f32({1, 1, 2}, {0, 12});
  EXPECT_TRUE(is_close(run("upsample_linear1d", {x, Dims{4}, false, kNone}),
                       f32({1, 1, 4}, {0, 3, 9, 12})));
  EXPECT_TRUE(
      is_close(run("upsample_linear1d", {x, Dims{4}, true, kNone}), f32({1, 1, 4}, {0, 4, 8, 12})));
  EXPECT_TRUE(is_close(run("upsample_nearest1d", {x, Dims{3}, kNone}), f32({1, 1, 3}, {0, 0, 12})));
  EXPECT_TRUE(is_close(run("_adaptive_avg_pool2d", {counting({1, 1, 3}), Dims{1, 2}}),
                       f32({1, 1, 2}, {1.5, 2.5})));
  expect_gradient("_adaptive_avg_pool2d", {1, 3, 5}, {Dims{2, 3}});
}

TEST(GridSamplingLowerings, InterpolatesInsideAndFollowsTheBorderModeOutside) {
  const auto sample = [](int border) {
    const Array grid = f32({1, 1, 2, 2}, {0, 0, 5, -1});
    return run("grid_sampler_2d", {counting({1, 1, 2, 2}), grid, /*bilinear*/ 0, border, true});
  };
  EXPECT_TRUE(is_close(sample(/*zeros*/ 0), f32({1, 1, 1, 2}, {2.5, 0})));
  EXPECT_TRUE(is_close(sample(/*border*/ 1), f32({1, 1, 1, 2}, {2.5, 2})));
}

TEST(AttentionLowerings, ACausalQueryAveragesTheValuesSoFarWhenScoresAreEqual) {
  const Array zeros = f32({1, 1, 2, 1}, {0, 0});
  EXPECT_TRUE(is_close(run("_scaled_dot_product_flash_attention_for_cpu",
                           {zeros, zeros, f32({1, 1, 2, 1}, {2, 6}), 0.0, true, kNone, kNone}),
                       f32({1, 1, 2, 1}, {2, 4})));
}

TEST(AttentionLowerings, PagedAttentionReadsOnlyTheSequencesOwnSlots) {
  const double unused = std::nan("");
  const Array cache = f32({2, 2, 1, 1}, {9, unused, 1, 2});
  const auto attend = [&](double length) {
    return run("quickmatch::paged_attention", {f32({1, 1, 1}, {0}), cache, cache,
                                               tensor(I64, {1, 2}, {1, 0}), i64({length}), kNone});
  };
  EXPECT_TRUE(is_close(attend(3), f32({1, 1, 1}, {4})));
  EXPECT_THROW(attend(5), CheckFailed);
}

// The interpreter has no solver, so tests/ops/test_assignment.py checks the values.
TEST(AssignmentLowering, GivesAPairForEachRowOrColumnOfTheShorterSide) {
  for (const Dims& shape : {Dims{4, 3, 2}, Dims{4, 2, 3}}) {
    FakeCall call({counting(shape), false});
    const std::vector<Value> indices = call.lower("quickmatch::linear_sum_assignment");
    ASSERT_EQ(indices.size(), 2);
    for (const Value each : indices) EXPECT_EQ(each.type(), (Type{I64, {4, 2}}));
  }
}

TEST(OptimizerLowerings, AdamsFirstStepIsTheLearningRateUnlessTheScalerFoundAnInfinity) {
  for (const double found_infinity : {0, 1}) {
    const Tensors zeros{f32({0, 0})};
    FakeCall call({Tensors{f32({1, 2})}, Tensors{f32({8, -4})}, zeros, zeros, Tensors{},
                   Tensors{f32({}, {1})}, 0.1, 0.9, 0.99, 0.0, 1e-12, false, false,
                   /*grad_scale=*/f32({}, {4}), f32({}, {found_infinity})});
    call.run("_fused_adam_");
    const bool skips = found_infinity == 1;
    EXPECT_TRUE(is_close(call.written(0), skips ? f32({1, 2}) : f32({0.9, 2.1})));
    EXPECT_TRUE(is_close(call.written(2), skips ? f32({0, 0}) : f32({0.2, -0.1})));
  }
}

}  // namespace
}  // namespace quickmatch::testing
