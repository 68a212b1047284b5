#include <future>
#include <thread>

#include "lazy/engine_lock.h"
#include "lazy/fixture.h"

namespace quickmatch::lazy {
namespace {

using Scheduler = LazyTest;

using namespace std::chrono_literals;

TEST_F(Scheduler, AFlushLeavesOtherThreadsCallsPending) {
  const Tensor mine = apply(kScale, {tensor({1})}, 2);
  std::thread([&] {
    const Tensor theirs = apply(kScale, {tensor({1})}, 3);
    flush();
    EXPECT_FALSE(is_pending(*theirs.storage));
  }).join();
  EXPECT_TRUE(is_pending(*mine.storage));
  EXPECT_EQ(read(mine), Floats{2});
}

TEST_F(Scheduler, WorkOutlivesTheThreadThatRecordedIt) {
  Tensor y;
  std::thread([&] { y = apply(kScale, {tensor({1, 2})}, 3); }).join();
  EXPECT_EQ(device.runs, 0);
  EXPECT_EQ(read(apply(kAdd, {y, y})), (Floats{6, 12}));
  EXPECT_EQ(device.runs, 2);
}

TEST_F(Scheduler, ThreadsReadEachOthersPendingValues) {
  constexpr int kThreads = 4;
  constexpr int kRounds = 100;
  const Tensor one = tensor({1});
  const Tensor total = tensor({0});
  std::vector<Tensor> counts;
  for (int index = 0; index < kThreads; ++index) counts.push_back(tensor({0}));
  std::vector<std::thread> threads;
  for (int index = 0; index < kThreads; ++index) {
    threads.emplace_back([&, index] {
      float last_seen = 0;
      for (int round = 0; round < kRounds; ++round) {
        assign(counts[index], kAdd, {counts[index], one});
        assign(total, kAdd, {total, one});
        const float seen = read(apply(kScale, {counts[(index + 1) % kThreads]}, 1))[0];
        EXPECT_GE(seen, std::exchange(last_seen, seen));
      }
    });
  }
  for (std::thread& thread : threads) thread.join();
  for (const Tensor& count : counts) EXPECT_EQ(read(count), Floats{kRounds});
  EXPECT_EQ(read(total), Floats{kThreads * kRounds});
}

TEST_F(Scheduler, AReaderWaitsForARunInProgressWithoutTheInterpretersLock) {
  std::promise<void> started;
  std::promise<void> reading;
  const Tensor y = apply(host_copy([&] {
                           started.set_value();
                           reading.get_future().wait();
                           const FakeEmbedder::InterpreterLock as_a_python_operator_would;
                         }),
                         {tensor({4})});
  std::thread reader([&] {
    started.get_future().wait();
    const FakeEmbedder::InterpreterLock lock;
    reading.set_value();
    EXPECT_EQ(read(y), Floats{4});
    EXPECT_TRUE(FakeEmbedder::InterpreterLock::is_held());
  });
  {
    const FakeEmbedder::InterpreterLock lock;
    flush();
  }
  reader.join();
  EXPECT_EQ(device.runs, 1);
}

TEST_F(Scheduler, AStorageMayBeDestroyedWhileItsCallRuns) {
  Tensor doomed;
  doomed = apply(host_copy([&] { std::thread([&] { doomed = {}; }).join(); }), {tensor({4})});
  const Tensor y = apply(kScale, {doomed}, 2);
  EXPECT_EQ(read(y), Floats{8});
  EXPECT_EQ(doomed.storage, nullptr);
}

TEST_F(Scheduler, AHostCallMayRecordAndRunAGraphOfItsOwn) {
  Floats nested;
  const Kernel kernel = host_copy([&] { nested = read(apply(kScale, {tensor({5})}, 2)); });
  EXPECT_EQ(read(apply(kScale, {apply(kernel, {tensor({1})})}, 3)), Floats{3});
  EXPECT_EQ(nested, Floats{10});
  EXPECT_EQ(device.runs, 2);
}

TEST_F(Scheduler, AHostCallCannotReadWhatItsOwnGraphComputes) {
  const Tensor y = apply(kScale, {tensor({1})}, 2);
  std::string error;
  apply(host_copy([&] { error = error_of([&] { read(y); }); }), {y});
  EXPECT_EQ(read(y), Floats{2});
  EXPECT_EQ(error,
            "an operator or signal handler used a device tensor that is still being computed");
}

TEST_F(Scheduler, AnErrorThatAnotherThreadMeetsIsKeptForTheOwner) {
  const Tensor good = apply(kScale, {tensor({1})}, 2);
  apply(kSqrt, {tensor({-1})});
  std::thread([&] { EXPECT_EQ(read(good), Floats{2}); }).join();
  EXPECT_EQ(error_of(flush), "negative input: raised by sqrt, which was recorded earlier");
  EXPECT_EQ(error_of(flush), "no error");
}

TEST_F(Scheduler, AForkWaitsForRunsAndHoldsBackNewOnes) {
  std::promise<void> started;
  std::atomic<bool> has_finished = false;
  const Kernel slow = host_copy([&] {
    started.set_value();
    std::this_thread::sleep_for(20ms);
    has_finished = true;
  });
  const Tensor x = tensor({1});
  auto first = std::async(std::launch::async, [&] { return read(apply(slow, {x})); });
  started.get_future().wait();
  pause_for_fork();
  EXPECT_TRUE(has_finished);
  auto second = std::async(std::launch::async, [&] { return read(apply(kScale, {x}, 2)); });
  EXPECT_EQ(second.wait_for(20ms), std::future_status::timeout);
  resume_after_fork();
  EXPECT_EQ(first.get(), Floats{1});
  EXPECT_EQ(second.get(), Floats{2});
}

}  // namespace
}  // namespace quickmatch::lazy
