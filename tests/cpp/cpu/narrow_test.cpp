// Narrow and quantized contractions give the right results with each row of the table of dot
// instructions: natively where this processor has the instruction, and by its expansion elsewhere.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <cstdlib>

#include "backend/metrics.h"
#include "cpu/backend.h"
#include "cpu/pipeline.h"
#include "harness/backend_harness.h"
#include "harness/narrow_cases.h"
#include "ir/builder.h"
#include "ir/text.h"

namespace quickmatch::testing {
namespace {

using cpu::Target;

bool uses_a_dot(const cpu::Program& program) {
  return std::ranges::any_of(program.steps, [](const cpu::Step& step) {
    return std::ranges::any_of(std::get<cpu::Kernel>(step).stages,
                               [](const cpu::Nest& nest) { return bool(nest.schedule.dot); });
  });
}

// No further from the exact result than eager's roundings take it.
void expect_accurate(Backend& backend, Scheme scheme, const NarrowShape& shape, uint64_t seed) {
  const RandomCase narrow = narrow_case(scheme, shape, shape.half, seed);
  const RandomCase wide = narrow_case(scheme, shape, DType::F32, seed);
  const std::vector<Array> exact = interpret(wide.graph, wide.inputs);
  const std::vector<Array> eager = interpret(narrow.graph, narrow.inputs);
  const std::vector<Array> actual = Harness(backend, narrow).run();
  // Attention may round its weights, which the interpreter does not.
  const double slack = scheme == Scheme::Attention ? 1.0 / 256 : 2e-6;
  for (size_t index = 0; index < exact.size(); ++index) {
    EXPECT_LE(relative_error(actual[index], exact[index]),
              relative_error(eager[index], exact[index]) + slack)
        << "output " << index << " with seed " << seed << " of\n"
        << print(narrow.graph);
  }
}

NarrowShape random_shape(Random& random, Scheme scheme, DType half) {
  const int64_t group = random.among({8, 32, 32, 32, 64, 128, 6});
  const bool is_long = scheme != Scheme::Convolution && random.one_in(8);
  return {.rows = is_long ? random.among({1, 7}) : random.among({1, 1, 2, 3, 4, 5, 13, 16, 33, 50}),
          .columns = random.among({2, 10, 16, 32, 34, 64, 70}),
          .depth = group * (is_long ? 4608 / group : random.among({1, 2, 2, 3})),
          .group = group,
          .half = half,
          .has_nibbles = random.one_in(2),
          .has_zero_points = random.one_in(3)};
}

std::vector<std::string> row_names() {
  std::vector<std::string> names = {"none"};
  for (const cpu::DotInstruction& row : cpu::dot_instructions()) names.emplace_back(row.name);
  return names;
}

class NarrowWithRow : public ::testing::TestWithParam<std::string> {};

TEST_P(NarrowWithRow, IsAsAccurateAsEager) {
  Target target = Target::host();
  target.force_dot(GetParam());
  const DType operand = target.dots.empty() ? DType::Bool : target.dots[0]->a;
  const DType half = operand == DType::F16 ? operand : DType::BF16;
  const auto is_for_row = [&](Scheme scheme) {
    const bool has_integers = scheme == Scheme::IntegerMatmul ||
                              scheme == Scheme::DynamicByChannel ||
                              scheme == Scheme::DynamicByGroup;
    return target.dots.empty() || has_integers == is_integer(operand);
  };
  const auto backend =
      cpu::make_backend(threads(2), target, [](const std::string& text) { ADD_FAILURE() << text; });
  const char* const count = std::getenv("FUZZ_COUNT");
  const int rounds = count == nullptr ? 1 : std::max(1, std::stoi(count) / 200);
  for (int index = 0; index < kSchemeCount; ++index) {
    const auto scheme = static_cast<Scheme>(index);
    if (!is_for_row(scheme)) continue;
    if (scheme == Scheme::Half || scheme == Scheme::DynamicByChannel) {
      const NarrowShape shape{37, 70,   128,
                              32, half, !target.dots.empty() && target.dots[0]->needs_nibbles()};
      const RandomCase sample = narrow_case(scheme, shape, half);
      EXPECT_EQ(uses_a_dot(cpu::plan(sample.graph, {target}, bounds_of(sample))),
                !target.dots.empty());
      expect_accurate(*backend, scheme, shape, 0);
    }
    for (int round = 0; round < rounds; ++round) {
      const uint64_t seed =
          std::hash<std::string>()(GetParam()) % 1000 * 100000 + index * 1000 + round;
      Random random(seed);
      expect_accurate(*backend, scheme, random_shape(random, scheme, half), seed);
    }
  }
}

INSTANTIATE_TEST_SUITE_P(, NarrowWithRow, ::testing::ValuesIn(row_names()), [](const auto& info) {
  std::string name = info.param;
  std::ranges::replace(name, '-', '_');
  return name;
});

// The schedules of wide vectors, in instructions that this processor has.
TEST(Narrow, IsAccurateWithTheLayoutsOfAmx) {
  Target target = Target::host();
  target.vector_bytes = 64;
  target.vector_registers = 32;
  target.dots = Target::named("sapphirerapids").dots;
  for (cpu::Dot& dot : target.dots) dot.is_emulated = true;
  const auto backend = cpu::make_backend(threads(2), target);
  for (const Scheme scheme :
       {Scheme::Half, Scheme::ByGroup, Scheme::DynamicByChannel, Scheme::DynamicByGroup}) {
    for (const int64_t rows : {1, 40})
      expect_accurate(*backend, scheme, {rows, 70, 128, 32, DType::BF16, true}, 1);
  }
}

// Lines that do and do not divide into tiles, an odd number of channels, and ragged sums.
TEST(Narrow, AMatrixUnitConvolvesImagesOfAnyWidth) {
  Target target = Target::host();
  target.force_dot("amx-tdpbf16ps");
  const auto backend = cpu::make_backend(threads(2), target);
  for (const auto [width, channels, size, stride] : {std::array<int64_t, 4>{14, 32, 3, 1},
                                                     {28, 16, 3, 1},
                                                     {39, 6, 3, 1},
                                                     {32, 3, 7, 2},
                                                     {7, 22, 3, 1},
                                                     {24, 50, 1, 2}}) {
    Random random(width);
    RandomCase narrow;
    const auto integers = [&](const Dims& shape) {
      std::vector<double> numbers(product(shape));
      for (double& number : numbers) number = static_cast<double>(random.between(-4, 4));
      narrow.inputs.arguments.push_back(Array::of({DType::BF16, shape}, numbers));
      return parameter(narrow.graph, std::ssize(narrow.inputs.arguments) - 1, {DType::BF16, shape});
    };
    const Value x = integers({3, channels, 5, width});
    const ConvSpec spec{{stride, stride}, {size / 2, size / 2}, {1, 1}};
    narrow.graph.outputs = {conv(x, integers({72, channels, size, size}), spec).id()};
    EXPECT_TRUE(uses_a_dot(cpu::plan(narrow.graph, {target, 2, 1 << 20}))) << width;
    EXPECT_EQ(relative_error(Harness(*backend, narrow).run()[0],
                             interpret(narrow.graph, narrow.inputs)[0]),
              0)
        << width;
  }
}

TEST(Narrow, WeightsArePackedOnceForAnyNumberOfRowsAndRebuiltExactly) {
  const auto backend = cpu::make_backend({});
  for (const Scheme scheme : {Scheme::ByChannel, Scheme::ByGroup, Scheme::DynamicByChannel,
                              Scheme::DynamicByGroup, Scheme::LookUp}) {
    for (const bool has_nibbles : {false, true}) {
      // The check before an instruction's first use packs weights of its own.
      for (const int64_t rows : {40, 1})
        expect_accurate(*backend, scheme, {rows, 70, 128, 32, DType::BF16, has_nibbles}, 0);
      std::vector<Argument> arguments;
      int64_t packed = 0;
      const int64_t unpacked = counter("WeightsUnpacked");
      std::vector<std::byte> weights;
      for (const int64_t rows : {40, 1, 3, 7}) {
        const RandomCase narrow =
            narrow_case(scheme, {rows, 70, 128, 32, DType::BF16, has_nibbles}, DType::BF16);
        // The weights come first, and are the same for any number of rows.
        arguments.resize(arguments.empty() ? 0 : 3);
        for (const Array& array : std::span(narrow.inputs.arguments).subspan(arguments.size())) {
          arguments.push_back({backend->upload(array.bytes().data(), array.type)});
        }
        backend->compile(narrow.graph)->run(arguments, {}, {});
        if (rows == 40) packed = counter("WeightsPrepacked");
        EXPECT_EQ(counter("WeightsPrepacked"), packed) << rows << " rows of\n"
                                                       << print(narrow.graph);
        weights = narrow.inputs.arguments[0].bytes();
      }
      EXPECT_EQ(counter("WeightsUnpacked"), unpacked);
      EXPECT_EQ(contents(*arguments[0].buffer), weights);
      EXPECT_EQ(counter("WeightsUnpacked"), unpacked + 1) << "the plain bytes were kept too";
    }
  }
}

TEST(Narrow, AGraphFollowsWeightsThatNoLongerFitFourBits) {
  const auto backend = cpu::make_backend({});
  std::shared_ptr<const Executable> executable;
  for (const bool is_narrow : {true, false, true}) {
    const RandomCase wide = narrow_case(
        Scheme::ByGroup, {1, 32, 64, 32, DType::BF16, is_narrow, !is_narrow}, DType::F32);
    if (!executable) executable = backend->compile(wide.graph);
    std::vector<Argument> arguments;
    for (const Array& array : wide.inputs.arguments)
      arguments.push_back({backend->upload(array.bytes().data(), array.type)});
    const Array exact = interpret(wide.graph, wide.inputs)[0];
    const Array actual =
        Array::from_bytes(exact.type, contents(*executable->run(arguments, {}, {})[0]).data());
    EXPECT_LT(relative_error(actual, exact), 1e-6);
  }
}

TEST(Narrow, AnInstructionThatGivesWrongResultsIsDroppedWithAWarning) {
  Target target = Target::host();
  const auto takes_bytes = [](const cpu::Dot& dot) { return is_byte(dot->a) && dot->side() == 1; };
  const auto real = std::ranges::find_if(target.dots, takes_bytes);
  if (real == target.dots.end()) GTEST_SKIP() << "this processor has no dot instruction for bytes";
  // A real instruction, described with the wrong sign for its rows.
  cpu::DotInstruction wrong = *real->instruction;
  wrong.name = "wrong";
  wrong.a = wrong.a == DType::I8 ? DType::U8 : DType::I8;
  target.dots = {{&wrong, 100}};
  std::vector<std::string> warnings;
  const auto backend =
      cpu::make_backend({}, target, [&](const std::string& text) { warnings.push_back(text); });
  for (const uint64_t seed : {1, 2})
    expect_accurate(*backend, Scheme::DynamicByChannel, {8, 32, 64, 32, DType::BF16, true}, seed);
  EXPECT_THAT(warnings, ::testing::ElementsAre(::testing::HasSubstr("dot instruction wrong")));
}

}  // namespace
}  // namespace quickmatch::testing
