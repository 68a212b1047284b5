#include "cpu/runtime/parallel_region.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <numeric>
#include <random>

#include "support/spin.h"

namespace quickmatch::cpu {
namespace {

using Part = Launch::Part;

// Work stealing. A thread takes its own tasks from the front, which keeps it on the same part of
// the data from kernel to kernel, and an idle thread steals from the back. One word holds the
// number of a part and how many of its tasks have gone from each end, so nobody has to reset it.
class alignas(kCacheLine) TaskQueue {
 public:
  // Returns a task's place among the `count` of this share, or a negative number if none is left.
  int64_t take(int64_t part, int64_t count, bool from_front) {
    int64_t seen = state_.load(std::memory_order_relaxed);
    while (true) {
      const int64_t state = std::max(seen, part << 2 * kBits);
      const int64_t front = state >> kBits & kMask;
      const int64_t back = state & kMask;
      if (state >> 2 * kBits != part || front + back >= count) return -1;
      if (state_.compare_exchange_weak(seen, state + (from_front ? kMask + 1 : 1),
                                       std::memory_order_relaxed)) {
        return from_front ? front : count - 1 - back;
      }
    }
  }

 private:
  static constexpr int kBits = 24;
  static constexpr int64_t kMask = (int64_t{1} << kBits) - 1;
  static_assert(Launch::kMaxTasksPerShare <= kMask);

  std::atomic<int64_t> state_ = 0;
};

void run_alone(const Part& part, const RunState& run) {
  Launch::Worker worker(*part.launch, run, 0);
  for (int64_t task = part.first; task < part.end; ++task) worker.run_task(task);
}

class Region {
 public:
  Region(std::span<const Part> parts, const RunState& run, int threads)
      : parts_(parts), run_(run), queues_(threads) {}

  void work(int thread) {
    int64_t shared_tasks = 0;  // up to the end of the current part
    for (int64_t index = 0; index < std::ssize(parts_); ++index) {
      const Part& part = parts_[index];
      if (part.threads > 1) shared_tasks += part.end - part.first;
      if (thread >= part.threads) continue;
      const bool follows_own = thread == 0 && index > 0 && parts_[index - 1].threads == 1;
      if (!follows_own) {
        spin_until([&] { return ended_.load(std::memory_order_acquire) >= index; });
      } else if (part.threads > 1) {
        ended_.store(index, std::memory_order_release);
      }
      part.threads == 1 ? run_alone(part, run_) : share(index, thread, shared_tasks);
    }
  }

 private:
  void share(int64_t index, int thread, int64_t tasks_at_end) {
    const Part& part = parts_[index];
    std::optional<Launch::Worker> worker;
    for (int turn = 0; turn < part.threads && ended_.load(std::memory_order_relaxed) == index;
         ++turn) {
      const int owner = (thread + turn) % part.threads;
      const int64_t first = part.start_of(owner);
      const int64_t count = part.start_of(owner + 1) - first;
      int64_t done = 0;
      for (int64_t place = 0; (place = queues_[owner].take(index, count, turn == 0)) >= 0; ++done) {
        if (!worker) worker.emplace(*part.launch, run_, thread);
        worker->run_task(first + place);
      }
      if (done > 0 && finished_.fetch_add(done, std::memory_order_acq_rel) + done == tasks_at_end)
        ended_.store(index + 1, std::memory_order_release);
    }
  }

  std::span<const Part> parts_;
  const RunState& run_;
  std::vector<TaskQueue> queues_;
  alignas(kCacheLine) std::atomic<int64_t> finished_ = 0;  // tasks of the parts that are shared
  alignas(kCacheLine) std::atomic<int64_t> ended_ = 0;     // parts
};

}  // namespace

void run_in_order(std::span<const Part> parts, const RunState& run) {
  for (; !parts.empty() && parts.front().threads == 1; parts = parts.subspan(1))
    run_alone(parts.front(), run);
  if (parts.empty()) return;
  const int threads = std::ranges::max(parts, {}, &Part::threads).threads;
  Region region(parts, run, threads);
  run.pool.run(threads, [&region](int thread) { region.work(thread); });
}

void run_whole(const Launch& launch, const RunState& run) {
  for (Part part = launch.part_from(0, run.threads);;
       part = launch.part_from(part.end, run.threads)) {
    run_in_order({&part, 1}, run);
    if (part.is_last()) return;
  }
}

void time_tasks(const Part& part, const RunState& run, std::vector<double>& seconds) {
  using Clock = std::chrono::steady_clock;
  // Whichever share comes first pays for the cache's misses, so each takes its turn at that.
  thread_local std::minstd_rand random;
  std::vector<int> order(part.threads);
  std::iota(order.begin(), order.end(), 0);
  std::ranges::shuffle(order, random);
  seconds.resize(part.end);
  for (const int thread : order) {
    Clock::time_point start = Clock::now();
    Launch::Worker worker(*part.launch, run, 0);
    for (int64_t task = part.start_of(thread); task < part.start_of(thread + 1); ++task) {
      worker.run_task(task);
      const Clock::time_point end = Clock::now();
      seconds[task] = std::chrono::duration<double>(end - std::exchange(start, end)).count();
    }
  }
}

}  // namespace quickmatch::cpu
