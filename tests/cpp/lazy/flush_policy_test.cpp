#include <set>
#include <thread>

#include "lazy/fixture.h"
#include "lazy/flush_policy.h"
#include "lazy/observer.h"
#include "support/hash.h"

namespace quickmatch::lazy {
namespace {

using Flushing = LazyTest;

TEST_F(Flushing, EagerModeRunsEachCall) {
  set_default_flush_policy(FlushPolicy::AfterEachCall);
  const Tensor y = apply(kScale, {apply(kScale, {tensor({1})}, 2)}, 3);
  EXPECT_EQ(device.runs, 2);
  EXPECT_EQ(read(y), Floats{6});
}

TEST_F(Flushing, ARefusedGraphBreakNamesItsOutermostCauseAndLosesNothing) {
  set_thread_flush_policy(FlushPolicy::Refused);
  std::thread([] { EXPECT_EQ(flush_policy(), FlushPolicy::AsNeeded); }).join();
  const Tensor y = apply(kScale, {tensor({1})}, 2);
  {
    const FlushScope scope({"needs values", "nonzero"});
    EXPECT_EQ(error_of([&] { read(y); }),
              "full_graph=True asks for one graph, but there is a graph break here: nonzero needs "
              "values");
  }
  EXPECT_EQ(device.runs, 0);
  const FlushScope exempt({.what = "learns shapes", .is_exempt = true});
  EXPECT_EQ(read(y), Floats{2});
}

TEST_F(Flushing, AProgramThatNeverSyncsIsFlushedAnyway) {
  const Tensor one = tensor({1});
  const Tensor total = tensor({0});
  int calls = 0;
  for (; device.runs == 0 && calls < 70'000; ++calls) assign(total, kAdd, {total, one});
  EXPECT_EQ(calls, 8192);
  EXPECT_EQ(read(total), Floats{8192});
}

TEST(AutoFlush, FlushesALoopOfAnyPeriodAtOnePointOfItsBody) {
  for (const int period : {7, 100, 1013, 4000}) {
    AutoFlush policy;
    std::multiset<int> phases;
    for (int call = 0; call < 100'000; ++call) {
      if (!policy.is_due_after(hash_bytes(std::to_string(call % period)), 1)) continue;
      phases.insert(call % period);
      policy.restart();
    }
    ASSERT_GE(phases.size(), 8) << period;
    EXPECT_EQ(*phases.begin(), *phases.rbegin()) << period;
  }
}

TEST(AutoFlush, CountsHeldMemoryAndTheCallsOfASubtrace) {
  AutoFlush policy;
  EXPECT_FALSE(policy.is_due_after(1, 1));
  policy.hold(int64_t{1} << 30);
  EXPECT_TRUE(policy.is_due_after(2, 1));
  policy.restart();
  EXPECT_FALSE(policy.is_due_after(3, 1));
  EXPECT_TRUE(policy.is_due_after(4, 65'536));
}

struct RunLog final : Observer {
  int32_t site() override { return ++sites; }
  void ran_at_once(std::string_view /*operation*/, std::string_view /*reason*/) override {}
  void ran(const GraphRun& run) override {
    std::string& line =
        runs.emplace_back(join_text(run.cause.what, run.was_compiled ? ", compiled" : "",
                                    run.has_failed ? ", failed" : "", ":"));
    for (const TracedCall& call : run.expanded.trace.calls) {
      line += join_text(" ", call.spec->name, "@", call.site);
    }
  }

  int32_t sites = 0;
  std::vector<std::string> runs;
};

TEST_F(Flushing, AnObserverSeesEachRunWithItsCauseAndSites) {
  RunLog log;
  observer() = &log;
  const Tensor x = tensor({4});
  const Tensor y = apply(kSqrt, {x});
  flush();
  EXPECT_EQ(read(apply(kSqrt, {x})), Floats{2});
  assign(x, kFill, {}, -1);
  apply(kSqrt, {x});
  EXPECT_THROW(flush(), FakeEmbedder::Attributed);
  log.runs.resize(3);
  EXPECT_EQ(log.runs, (std::vector<std::string>{"a sync, compiled: sqrt@1",
                                                "a value was read on the host: sqrt@2",
                                                "a sync, compiled, failed: fill@3 sqrt@4"}));
}

TEST_F(Flushing, ProfilerRangesNest) {
  device.is_profiling = true;
  read(apply(kSqrt, {apply(kScale, {tensor({2})}, 2)}));
  EXPECT_EQ(device.profile,
            (std::vector<std::string>{"+quickmatch::prepare", "-quickmatch::prepare",
                                      "+quickmatch::graph", "+quickmatch::kernel[scale+sqrt]",
                                      "-quickmatch::kernel[scale+sqrt]", "-quickmatch::graph"}));
}

}  // namespace
}  // namespace quickmatch::lazy
