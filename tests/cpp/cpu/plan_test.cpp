// What the CPU compiler makes of the patterns that models are built from.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <ranges>

#include <set>

#include "cpu/codegen/emitter.h"
#include "cpu/codegen/frame.h"
#include "cpu/jit/jit.h"
#include "cpu/pipeline.h"
#include "ir/builder.h"

namespace quickmatch::cpu {
namespace {

using ::testing::ContainsRegex;

class CpuPlan : public ::testing::Test {
 protected:
  Value input(Dims shape, bool donated = false) {
    return parameter(graph_, inputs_++, {DType::F32, std::move(shape)}, donated);
  }

  Program planned(Values outputs, const std::string& target = "avx2", int threads = 2) {
    for (const Value output : outputs) graph_.outputs.push_back(output.id());
    inputs_ = 0;
    return plan(std::exchange(graph_, {}), {Target::named(target), threads, int64_t{1} << 30});
  }

  Value linear(int64_t rows) {
    const Value product = dot(input({rows, 384}), transpose(input({1536, 384}), 0, 1));
    return maximum(product + input({1536}), 0);
  }

  Graph graph_;
  int inputs_ = 0;
};

Value softmax(Value x) {
  const Value weights = exp(x - reduce(x, Combiner::Max, {1}, true));
  return weights / sum(weights, {1}, true);
}

std::vector<Nest> nests_of(const Program& program) {
  std::vector<Nest> nests;
  for (const Step& step : program.steps) {
    if (const auto* kernel = std::get_if<Kernel>(&step)) {
      nests.insert(nests.end(), kernel->stages.begin(), kernel->stages.end());
    }
  }
  return nests;
}

bool is_in_place(const Program& program, ArrayId output) {
  return program.arrays[output].is_donated;
}

int64_t tasks_of(const Step& step) { return std::get<Kernel>(step).tasks(); }

int64_t waves_of(const Program& program) {
  return std::ranges::count_if(program.steps, [&](const Step& step) {
    const auto* kernel = std::get_if<Kernel>(&step);
    return kernel != nullptr && !program.is_prepack_step(step) && !kernel->joins_previous;
  });
}

TEST_F(CpuPlan, IndependentMatmulsShareAWaveAndTheirReaderStartsTheNext) {
  const auto project = [&](Value x, int64_t columns) { return dot(x, input({768, columns})); };
  const Value x = input({128, 768});
  const Value q = project(x, 768);
  const Value k = project(x, 512);
  const Value v = project(x, 256);
  const Program program = planned({dot(transpose(q, 0, 1), k), v}, "avx2", 64);
  EXPECT_EQ(waves_of(program), 2) << program;
}

TEST_F(CpuPlan, AnUpdateInPlaceWaitsForTheReadersOfTheOldValue) {
  const Value weight = input({256, 256}, true);
  const Value product = dot(input({64, 256}), weight);
  const Program program = planned({product, weight * 2}, "avx2", 64);
  EXPECT_TRUE(is_in_place(program, program.outputs[1]));
  EXPECT_EQ(waves_of(program), 2) << program;
}

TEST_F(CpuPlan, ManyThreadsConvolveASmallImageDirectlyToSaveBarriers) {
  const auto waves = [&](int threads) {
    const ConvSpec spec{{1, 1}, {1, 1}, {1, 1}, 1};
    const Value image = conv(input({1, 256, 14, 14}), input({256, 256, 3, 3}), spec);
    return waves_of(planned({image}, "avx512", threads));
  };
  EXPECT_LE(waves(64) + 2, waves(8));
}

TEST_F(CpuPlan, ASmallKernelIsCutForFewOfManyThreads) {
  const int64_t tasks = tasks_of(planned({input({16384}) * 2}, "avx2", 64).steps.at(0));
  EXPECT_GT(tasks, 1);
  EXPECT_LE(tasks, 16);
}

TEST_F(CpuPlan, ASoftmaxStaysOneKernelOnManyThreads) {
  EXPECT_EQ(planned({softmax(input({128, 4096}))}, "avx2", 64).steps.size(), 1);
}

TEST_F(CpuPlan, ThreadsShareTheSumOfASmallProduct) {
  const Program program =
      planned({dot(transpose(input({65536, 12}), 0, 1), input({65536, 16}))}, "avx2", 64);
  EXPECT_GE(std::ranges::max(program.steps | std::views::transform(tasks_of)), 64);
}

TEST_F(CpuPlan, MovementDissolvesIntoAPointwiseChain) {
  const Value x = slice(transpose(input({64, 100}), 0, 1), 0, 10, 80);
  const Program program = planned({tanh(reshape(x, {80, 4, 16}) * input({16}) + 1)});
  EXPECT_EQ(nests_of(program).size(), 1) << program;
  EXPECT_EQ(program.arena_bytes, 0);
}

TEST_F(CpuPlan, PartsOfAConcatenationAreComputedInPlace) {
  const Value joined = concat({exp(input({32, 64})), sum(input({32, 64, 50}), {2})}, 1);
  const Program program = planned({joined});
  EXPECT_EQ(nests_of(program).size(), 2) << program;
  EXPECT_EQ(program.arena_bytes, 0);
}

TEST_F(CpuPlan, ARotaryEmbeddingIsOneNest) {
  const Value x = input({12, 50, 64});
  const Value turned = concat({-slice(x, 2, 32, 32), slice(x, 2, 0, 32)}, 2);
  const Program program = planned({x * input({50, 64}) + turned * input({50, 64})});
  EXPECT_EQ(nests_of(program).size(), 1) << program;
  EXPECT_EQ(program.arena_bytes, 0);
}

TEST_F(CpuPlan, CostlyHalvesOfAConcatenationAreNotComputedTwice) {
  const Value x = input({600, 64});
  const Value joined = concat({exp(slice(x, 1, 32, 32)), slice(x, 1, 0, 32)}, 1);
  EXPECT_EQ(nests_of(planned({joined * x})).size(), 3);
}

TEST(Tuning, EqualTasksAreSharedEvenlyAmongThreads) {
  const Tuning::Threads tuning;
  EXPECT_EQ(tuning.for_tasks(21 * tuning.min_thread_cycles, 32, 64), 32);
  EXPECT_EQ(tuning.for_tasks(21 * tuning.min_thread_cycles, 32, 8), 8);
  EXPECT_EQ(tuning.for_tasks(tuning.min_thread_cycles, 32, 64), 1);
}

TEST_F(CpuPlan, SoftmaxIsOneKernelWithNoTemporaryInMemory) {
  const Program program = planned({softmax(input({4096, 1000}))});
  ASSERT_EQ(program.steps.size(), 1) << program;
  EXPECT_EQ(program.arena_bytes, 0);
  EXPECT_LE(std::get<Kernel>(program.steps[0]).scratch_bytes, 128 << 10);
}

TEST_F(CpuPlan, AnOptimizerUpdateIsOnePassInPlace) {
  const Dims shape = {512, 784};
  const Value grad = input(shape);
  const Value mean = input(shape, true) * 0.9 + grad * 0.1;
  const Value square = input(shape, true) * 0.999 + grad * grad * 0.001;
  const Value rate = convert(scalar(graph_, 0, DType::F64), DType::F32);
  const Value weight = input(shape, true) * 0.99 - rate * mean / (sqrt(square) + 1e-8);
  const Program program = planned({mean, square, weight});
  EXPECT_EQ(nests_of(program).size(), 1) << program;
  for (const ArrayId output : program.outputs) EXPECT_TRUE(is_in_place(program, output));
}

TEST_F(CpuPlan, AnArgumentIsNotOverwrittenBeforeACheck) {
  const Value early = input({1000}, true) + 1;
  check(early < 5);
  const Program program = planned({early, input({1000}, true) + 1});
  EXPECT_FALSE(is_in_place(program, program.outputs[0]));
  EXPECT_TRUE(is_in_place(program, program.outputs[1]));
}

TEST_F(CpuPlan, WritingOneRowCopiesNoOther) {
  Value table = input({1000, 64}, true);
  for (const int64_t row : {5, 6, 7}) {
    const Value before = slice(table, 0, row - 1, 1);
    table = update(table, exp(before), {{1, 64}, {64, 1}, row * 64});
  }
  const Program program = planned({table});
  EXPECT_TRUE(is_in_place(program, program.outputs[0]));
  for (const Nest& nest : nests_of(program)) EXPECT_EQ(nest.points(), 64) << program;
}

TEST_F(CpuPlan, ASmallEditBeforeACheckCopiesNothingElse) {
  const Value slots = convert(input({3}), DType::I64);
  Value cache = scatter(input({1000, 64}, true), {slots}, input({3, 64}), Combiner::Replace);
  cache = update(cache, input({1, 64}), {{1, 64}, {64, 1}, 128});
  check(gather(cache, {slots}) < 5);
  const Program program = planned({cache});
  EXPECT_TRUE(is_in_place(program, program.outputs[0])) << program;
  for (const Nest& nest : nests_of(program)) EXPECT_LE(nest.points(), 3 * 64) << program;
}

TEST_F(CpuPlan, AResultTakesTheMemoryOfAnArgumentThatHasDied) {
  const Value total = sum(input({256, 256}, true), {0, 1});
  const Program program = planned({input({256, 256}) * total});
  EXPECT_TRUE(is_in_place(program, program.outputs[0])) << program;
}

TEST_F(CpuPlan, RowsThatAFewSumsGatherAreReadWhereTheyLie) {
  const Value rows = gather(input({5000, 128}), {convert(input({2000}), DType::I64)});
  const Program program = planned({sum(unsqueeze(rows, 1) * input({4, 128}), {2})});
  EXPECT_EQ(nests_of(program).size(), 1) << program;
}

TEST_F(CpuPlan, AHugeModelIsNotHeldTwice) {
  const Program program = planned({dot(linear(64), transpose(input({200000, 1536}), 0, 1))});
  for (const Array& array : program.arrays) EXPECT_NE(array.kind, Array::Kind::Prepacked);
}

TEST_F(CpuPlan, AMatmulTakesItsEpilogueAndPrepacksItsWeights) {
  const Program program = planned({linear(512)});
  const std::vector<Nest> nests = nests_of(program);
  ASSERT_EQ(nests.size(), 2) << program;
  EXPECT_EQ(program.arrays[nests[0].output().array].kind, Array::Kind::Prepacked);
  EXPECT_EQ(nests[1].schedule.rows * nests[1].schedule.vectors, 12);
}

TEST_F(CpuPlan, WeightsThatAreBeingTrainedAreNotPrepacked) {
  const Value weight = input({256, 256}, true);
  const Program program = planned({dot(input({64, 256}), transpose(weight, 0, 1)), weight * 0.5});
  for (const Array& array : program.arrays) EXPECT_NE(array.kind, Array::Kind::Prepacked);
}

TEST_F(CpuPlan, AttentionNeverStoresItsScores) {
  const Dims shape = {2, 4, 2048, 32};
  const AttentionInputs inputs{input(shape), input(shape), input(shape), {}, {}, 0.2, 0, true};
  const AttentionResult forward = attention(inputs);
  const auto [query, key, value] = attention_grad(input(shape), inputs, forward);
  const Program program = planned({forward.output, query, key, value});
  const int64_t score_bytes = int64_t{2} * 4 * 2048 * 2048 * 4;
  EXPECT_LT(program.arena_bytes, score_bytes / 8);
}

TEST_F(CpuPlan, OverlappingSlicesAreNotAllPrepacked) {
  const Value table = input({4096, 64});
  std::vector<Value> products;
  for (int64_t rows = 256; rows <= 4096; rows += 256)
    products.push_back(dot(input({64, 64}, true), transpose(slice(table, 0, 0, rows), 0, 1)));
  const int64_t table_bytes = table.type().bytes();
  int64_t prepacked = 0;
  for (const Array& array : planned(products).arrays)
    prepacked += array.kind == Array::Kind::Prepacked ? array.bytes : 0;
  EXPECT_GT(prepacked, 0);
  EXPECT_LE(prepacked, 2 * table_bytes);
}

TEST_F(CpuPlan, ARowScanInF64NeverStoresItsWideValues) {
  const Value wide = scan(convert(input({100, 1000}), DType::F64), Combiner::Add, 1);
  const Program program = planned({convert(wide, DType::F32)});
  EXPECT_EQ(program.steps.size(), 1) << program;
  EXPECT_EQ(program.arena_bytes, 0);
}

TEST_F(CpuPlan, ChannelsStayLastBetweenConvolutions) {
  const ConvSpec spec{{1, 1}, {0, 0}, {1, 1}};
  Value x = conv(input({1, 64, 28, 28}), input({128, 64, 1, 1}), spec);
  x = conv(maximum(x * input({128, 1, 1}), 0), input({64, 128, 1, 1}), spec);
  const Program program = planned({sum(x, {2, 3})});
  for (const Nest& nest : nests_of(program)) {
    if (program.arrays[nest.output().array].kind == Array::Kind::Prepacked) continue;
    EXPECT_TRUE(std::ranges::none_of(nest.accesses, &Access::is_transposed)) << nest;
  }
}

TEST_F(CpuPlan, AConstantWinogradFilterIsPackedHoweverFewTheTiles) {
  const Value y = conv(input({1, 128, 8, 8}), input({128, 128, 3, 3}), {{1, 1}, {1, 1}, {1, 1}});
  const std::vector<Nest> nests = nests_of(planned({y}));
  const auto product = std::ranges::find_if(nests, &Nest::has_reduction);
  ASSERT_NE(product, nests.end());
  EXPECT_EQ(product->points(), 16 * 16 * 128 * 128);
  EXPECT_NE(product->accesses[match_matmul(*product, product->vector_axis()).panel].panel_axis,
            kNone);
}

TEST_F(CpuPlan, AValueForEachFewChannelsLeavesTheChannelsWhole) {
  const Value by_channel = reshape(broadcast_to(input({8, 1}), {8, 4}), {32});
  const Nest nest = nests_of(planned({input({4096, 32}) * by_channel})).back();
  EXPECT_EQ(nest.axes[nest.vector_axis()].extent, 32) << nest;
}

TEST_F(CpuPlan, AWideImageBetweenTwoConvolutionsStaysInCache) {
  const Value wide =
      conv(input({2, 16, 112, 112}), input({64, 16, 1, 1}), {{1, 1}, {0, 0}, {1, 1}});
  const Value narrow = conv(maximum(wide, 0), input({64, 1, 3, 3}), {{2, 2}, {1, 1}, {1, 1}, 64});
  const Program program = planned({permute(narrow, {0, 2, 3, 1})});
  EXPECT_EQ(program.arena_bytes, 0) << program;
}

TEST_F(CpuPlan, NewSizesNeedNoNewCode) {
  const auto keys = [&](int64_t rows) {
    std::set<std::string> all;
    for (const Nest& nest : nests_of(planned({softmax(linear(rows))}))) all.insert(code_key(nest));
    return all;
  };
  EXPECT_EQ(keys(37), keys(500));
}

TEST_F(CpuPlan, EachTargetGetsItsOwnVectors) {
  const std::pair<std::string, std::string> expected[] = {{"avx2", "vfmadd[0-9]+ps.*ymm"},
                                                          {"avx512", "vfmadd[0-9]+ps.*zmm2[0-9]"},
                                                          {"neon", "fmla.*v2[0-9]\\.4s"}};
  for (const auto& [name, instruction] : expected) {
    const Target target = Target::named(name);
    std::string text;
    for (const Nest& nest : nests_of(planned({softmax(linear(100))}, name))) {
      text += assembly(target,
                       {"", [&](llvm::Function& function) { emit_nest(nest, target, function); }});
    }
    EXPECT_THAT(text, ContainsRegex(instruction)) << name;
  }
}

}  // namespace
}  // namespace quickmatch::cpu
