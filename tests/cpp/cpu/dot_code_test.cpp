// The inner loop that each dot instruction gets, on a processor that has it.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <regex>

#include "cpu/codegen/emitter.h"
#include "cpu/jit/jit.h"
#include "cpu/pipeline.h"
#include "harness/inner_loop.h"
#include "harness/narrow_cases.h"

namespace quickmatch::testing {
namespace {

struct Expected {
  std::string target;
  std::string row;  // that it chooses, if not forced
  Scheme scheme;
  int dots;
  int max_instructions;  // in the loop, the dots included
  bool is_forced = false;
};

int count(const std::string& text, const std::string& pattern) {
  const std::regex regex(pattern);
  return static_cast<int>(std::distance(std::sregex_iterator(text.begin(), text.end(), regex), {}));
}

cpu::Nest matmul_on(const cpu::Target& target, Scheme scheme, DType half) {
  const RandomCase narrow =
      narrow_case(scheme, {512, 256, 384, 32, half, scheme == Scheme::DynamicByGroup}, half);
  const cpu::Program program =
      cpu::plan(narrow.graph, {target, 2, int64_t{1} << 30}, bounds_of(narrow));
  return std::get<cpu::Kernel>(program.steps.back()).stages.back();
}

TEST(DotCode, AMatrixUnitLoadsFourTilesForFourDotsAndSpillsNone) {
  const cpu::Target target = cpu::Target::named("graniterapids");
  for (const auto& [mnemonic, scheme, half] :
       {std::tuple("tdpbusd", Scheme::DynamicByChannel, DType::BF16),
        {"tdpbf16ps", Scheme::Half, DType::BF16},
        {"tdpfp16ps", Scheme::Half, DType::F16}}) {
    const cpu::Nest nest = matmul_on(target, scheme, half);
    const auto emit = [&](llvm::Function& function) { cpu::emit_nest(nest, target, function); };
    const std::string code = cpu::assembly(target, {"", emit});
    for (const char* each : {mnemonic, "tileload", "tilestore"})
      EXPECT_EQ(count(code, each), 4) << code;
  }
}

TEST(DotCode, InnerLoopsAreMostlyDotsAndSpillNothing) {
  using enum Scheme;
  const Expected all[] = {
      {"avx2", "avx2-pmaddwd", DynamicByChannel, 12, 38},
      {"avx2", "avx2-pmaddubsw", DynamicByGroup, 12, 38},
      {"avx512", "avx512-pmaddwd", DynamicByChannel, 24, 64},
      {"avx512", "avx512-pmaddubsw", DynamicByGroup, 24, 64},
      {"alderlake", "avxvnni-vpdpbusd", DynamicByChannel, 12, 26},
      {"alderlake", "avxvnni-vpdpwssd", DynamicByChannel, 12, 26, true},
      {"znver4", "avx512-vpdpbusd", DynamicByChannel, 24, 42},
      {"znver4", "avx512-vpdpbusd", DynamicByGroup, 24, 42},
      {"znver4", "avx512-vpdpwssd", DynamicByChannel, 24, 42, true},
      {"znver4", "avx512-vdpbf16ps", Half, 24, 42},
      {"neoverse-v2", "neon-smmla", DynamicByChannel, 16, 64},
      {"neoverse-v2", "neon-bfmmla", Half, 16, 64},
      {"neoverse-v2", "neon-sdot", DynamicByChannel, 24, 48, true},
      {"neoverse-v2", "neon-bfdot", Half, 24, 48, true},
  };
  for (const Expected& expected : all) {
    cpu::Target target = cpu::Target::named(expected.target);
    if (expected.is_forced) target.force_dot(expected.row);
    const cpu::Nest nest = matmul_on(target, expected.scheme, DType::BF16);
    ASSERT_TRUE(nest.schedule.dot) << nest;
    EXPECT_EQ(nest.schedule.dot->name, expected.row);

    std::string mnemonic = expected.row.substr(expected.row.find('-') + 1);
    if (mnemonic.starts_with("pm")) mnemonic.insert(0, "v");
    const std::string loop = inner_loop(nest, target, mnemonic);
    EXPECT_EQ(count(loop, mnemonic), expected.dots) << expected.row << '\n' << loop;
    EXPECT_LE(count(loop, "\n "), expected.max_instructions) << expected.row << '\n' << loop;
    EXPECT_EQ(count(loop, "[xyzt]mm.*%r[sb]p\\)|\\(%r[sb]p\\).*mm|q[0-9].*\\[sp"), 0)
        << expected.row << '\n'
        << loop;
  }
}

TEST(DotCode, RowsAreChosenByRateAndNotByFlag) {
  const auto names = [](const std::string& target) {
    std::vector<std::string_view> all;
    for (const cpu::Dot& dot : cpu::Target::named(target).dots) all.push_back(dot->name);
    return all;
  };
  EXPECT_THAT(names("znver4"), ::testing::Contains("avx512-vdpbf16ps"));
  EXPECT_TRUE(cpu::Target::named("sapphirerapids").has("avx512bf16"));
  EXPECT_THAT(names("sapphirerapids"), ::testing::Not(::testing::Contains("avx512-vdpbf16ps")));
}

}  // namespace
}  // namespace quickmatch::testing
