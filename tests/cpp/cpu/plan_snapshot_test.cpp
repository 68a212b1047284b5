// The plans of small graphs for each kind of processor, as text in plans/. A change of heuristic
// shows there as a diff, on any host. UPDATE_SNAPSHOTS=1 rewrites the files.
#include <gtest/gtest.h>

#include <sstream>

#include "cpu/pipeline.h"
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

INSTANTIATE_TEST_SUITE_P(, PlanSnapshot,
                         ::testing::Combine(::testing::Values("avx2", "avx512", "neon"),
                                            ::testing::Values(2, 32)),
                         [](const auto& info) { return name_of(info.param); });

}  // namespace
}  // namespace quickmatch::cpu
