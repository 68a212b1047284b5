// The CPU backend against the interpreter, on random programs.
#include <gtest/gtest.h>

#include "cpu/backend.h"
#include "harness/backend_harness.h"
#include "harness/fuzz.h"

namespace quickmatch::testing {
namespace {

void fuzz_backend(uint64_t first_seed, int64_t count, const cpu::ThreadPool& pool,
                  const cpu::Target& target) {
  const std::shared_ptr<Backend> backend = cpu::make_backend(pool, target);
  fuzz(first_seed, count, [&](const RandomCase& program) {
    Harness harness(*backend, program);
    std::vector<Array> first = harness.run();
    const std::vector<Array> second = harness.run();
    for (size_t index = 0; index < first.size(); ++index) {
      require(first[index].words == second[index].words, "output ", index, " differs between runs");
    }
    return first;
  });
}

TEST(CpuFuzz, OnOneThread) { fuzz_backend(1'000'000, 150, threads(1), cpu::Target::host()); }

TEST(CpuFuzz, OnThreeThreads) { fuzz_backend(2'000'000, 150, threads(3), cpu::Target::host()); }

// Small kernels then get any number of threads, from one to all, and share parallel regions.
cpu::Target with_cheap_threads() {
  cpu::Target target = cpu::Target::host();
  target.tuning.threads.min_thread_cycles = 20;
  target.tuning.threads.task_cycles = 40;
  return target;
}

TEST(CpuFuzz, OnManyThreads) { fuzz_backend(6'000'000, 100, threads(7), with_cheap_threads()); }

TEST(CpuFuzz, OnThreadsThatNeverRunAtOnce) {
  fuzz_backend(6'000'000, 100, {.size = [] { return 7; }}, with_cheap_threads());
}

TEST(CpuFuzz, WithNarrowVectors) {
  if (!cpu::Target::host().is_x86()) GTEST_SKIP() << "this processor cannot run SSE2 code";
  fuzz_backend(3'000'000, 60, threads(2), cpu::Target::named("sse2"));
}

// Small programs then need all the tiling that large ones do.
TEST(CpuFuzz, WithTinyCaches) {
  cpu::Target target = cpu::Target::host();
  target.l1_bytes = 256;
  target.l2_bytes = 2048;
  fuzz_backend(5'000'000, 100, threads(2), target);
}

// The schedules of AVX-512, in instructions that this processor has.
TEST(CpuFuzz, WithWideVectors) {
  cpu::Target target = cpu::Target::host();
  target.vector_bytes = 64;
  target.vector_registers = 32;
  fuzz_backend(4'000'000, 60, threads(2), target);
}

}  // namespace
}  // namespace quickmatch::testing
