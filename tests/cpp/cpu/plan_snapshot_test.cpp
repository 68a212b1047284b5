// The plans of small graphs for each kind of processor, as text in plans/. A change of heuristic
// shows there as a diff, on any host. UPDATE_SNAPSHOTS=1 rewrites the files.
#include <gtest/gtest.h>

#include <sstream>

#include "cpu/pipeline.h"
#include "harness/narrow_cases.h"
#include "harness/sample_graphs.h"
#include "harness/snapshot.h"
#include "support/errors.h"

namespace quickmatch::cpu {
namespace {

// Without the arithmetic and the loads, which no heuristic changes without changing the rest.
std::string summary_of(const Program& program) {
  std::istringstream text(join_text(program));
  std::string summary;
  for (std::string line; std::getline(text, line);) {
    if (!line.starts_with("    e")) summary += line + '\n';
  }
  return summary;
}

using Setting = std::tuple<std::string, int>;  // a target, and a number of threads

std::string name_of(const Setting& setting) {
  return join_text(std::get<0>(setting), "_", std::get<1>(setting), "_threads");
}

class PlanSnapshot : public ::testing::TestWithParam<Setting> {};

TEST_P(PlanSnapshot, IsUnchanged) {
  const auto& [target, threads] = GetParam();
  const Machine machine{Target::named(target), threads, int64_t{1} << 30};
  std::string text;
  for (auto& [name, graph] : testing::sample_graphs()) {
    text += join_text("== ", name, '\n', summary_of(plan(std::move(graph), machine)), '\n');
  }
  testing::expect_snapshot("tests/cpp/cpu/plans/" + name_of(GetParam()) + ".txt", text);
}

TEST(NarrowPlanSnapshot, IsUnchanged) {
  using testing::Scheme;
  const std::pair<const char*, Scheme> schemes[] = {{"bfloat16", Scheme::Half},
                                                    {"int8 weights", Scheme::ByChannel},
                                                    {"int4 weights", Scheme::ByGroup},
                                                    {"dynamic int8", Scheme::DynamicByChannel},
                                                    {"dynamic int4", Scheme::DynamicByGroup}};
  std::string text;
  for (const auto& [name, scheme] : schemes) {
    for (const int64_t rows : {1, 128}) {
      const bool has_nibbles = scheme == Scheme::ByGroup || scheme == Scheme::DynamicByGroup;
      const auto narrow = testing::narrow_case(
          scheme, {rows, 1024, 512, 32, DType::BF16, has_nibbles}, DType::BF16);
      for (const char* target : {"avx2", "znver4", "sapphirerapids", "neoverse-v2"}) {
        const Program program = plan(narrow.graph, {Target::named(target), 2, int64_t{1} << 30},
                                     testing::bounds_of(narrow));
        text +=
            join_text("== ", name, ", ", rows, " rows, ", target, '\n', summary_of(program), '\n');
      }
    }
  }
  testing::expect_snapshot("tests/cpp/cpu/plans/narrow.txt", text);
}

INSTANTIATE_TEST_SUITE_P(, PlanSnapshot,
                         ::testing::Combine(::testing::Values("avx2", "avx512", "neon"),
                                            ::testing::Values(2, 32)),
                         [](const auto& info) { return name_of(info.param); });

}  // namespace
}  // namespace quickmatch::cpu
