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

// Parts that run at once, with no barrier between them.
struct Wave {
  std::span<const Part> parts;
  int threads = 1;
  int64_t tasks = 0;

  // The tasks of `part` that are in this thread's queue.
  std::pair<int64_t, int64_t> share(const Part& part, int thread) const {
    const int turned = thread - part.launch->first_thread() % threads;
    const int place = turned < 0 ? turned + threads : turned;
    if (place >= part.threads) return {};
    return {part.start_of(place), part.start_of(place + 1)};
  }

  int64_t queue_length(int thread) const {
    int64_t length = 0;
    for (const Part& part : parts) {
      const auto [first, end] = share(part, thread);
      length += end - first;
    }
    return length;
  }

  std::pair<const Launch*, int64_t> task_at(int thread, int64_t place) const {
    for (const Part* part = parts.data();; ++part) {
      const auto [first, end] = share(*part, thread);
      if (first + place < end) return {part->launch, first + place};
      place -= end - first;
    }
  }
};

Wave first_wave(std::span<const Part> parts, int available) {
  Wave wave;
  size_t count = 0;
  do {
    const Part& part = parts[count++];
    wave.threads = std::max(wave.threads, part.launch->first_thread() + part.threads);
    wave.tasks += part.end - part.first;
  } while (count < parts.size() && parts[count].launch->joins_previous());
  wave.parts = parts.first(count);
  wave.threads = wave.tasks == 1 ? 1 : std::min(wave.threads, available);
  return wave;
}

// Work stealing. A thread takes its own tasks from the front, which keeps it on the same part of
// the data from kernel to kernel, and an idle thread steals from the back. One word holds the
// number of a wave and how many of its tasks have gone from each end, so nobody has to reset it.
class alignas(kCacheLine) TaskQueue {
 public:
  bool is_past(int64_t wave) const {
    return state_.load(std::memory_order_relaxed) >> 2 * kBits > wave;
  }

  // Returns a task's place among the `count` of this queue, or a negative number if none is left.
  int64_t take(int64_t wave, int64_t count, bool from_front) {
    int64_t seen = state_.load(std::memory_order_relaxed);
    while (true) {
      const int64_t state = std::max(seen, wave << 2 * kBits);
      const int64_t front = state >> kBits & kMask;
      const int64_t back = state & kMask;
      if (state >> 2 * kBits != wave || front + back >= count) return -1;
      const int64_t next = front + back + 1 == count ? (wave + 1) << 2 * kBits
                                                     : state + (from_front ? kMask + 1 : 1);
      if (state_.compare_exchange_weak(seen, next, std::memory_order_relaxed))
        return from_front ? front : count - 1 - back;
    }
  }

 private:
  static constexpr int kBits = 24;
  static constexpr int64_t kMask = (int64_t{1} << kBits) - 1;
  static_assert(Launch::kMaxTasksPerShare <= kMask / 2 + 1);  // the rest of a wave is short

  std::atomic<int64_t> state_ = 0;
};

void run_alone(const Wave& wave, const RunState& run) {
  for (const Part& part : wave.parts) {
    Launch::Worker worker(*part.launch, run, 0);
    for (int64_t task = part.first; task < part.end; ++task) worker.run_task(task);
  }
}

class Region {
 public:
  Region(std::span<const Wave> waves, const RunState& run, int threads)
      : waves_(waves), run_(run), queues_(threads) {}

  void work(int thread) {
    int64_t shared_tasks = 0;  // up to the end of the current wave
    for (int64_t index = 0; index < std::ssize(waves_); ++index) {
      const Wave& wave = waves_[index];
      if (wave.threads > 1) shared_tasks += wave.tasks;
      if (thread >= wave.threads) continue;
      const bool follows_own = thread == 0 && index > 0 && waves_[index - 1].threads == 1;
      if (!follows_own) {
        spin_until([&] { return ended_.load(std::memory_order_acquire) >= index; });
      } else if (wave.threads > 1) {
        ended_.store(index, std::memory_order_release);
      }
      wave.threads == 1 ? run_alone(wave, run_) : share(index, thread, shared_tasks);
    }
  }

 private:
  void share(int64_t index, int thread, int64_t tasks_at_end) {
    const Wave& wave = waves_[index];
    std::optional<Launch::Worker> worker;
    const Launch* current = nullptr;
    for (int turn = 0; turn < wave.threads && ended_.load(std::memory_order_relaxed) == index;
         ++turn) {
      const int owner = (thread + turn) % wave.threads;
      if (queues_[owner].is_past(index)) continue;
      const int64_t count = wave.queue_length(owner);
      int64_t done = 0;
      for (int64_t place = 0; (place = queues_[owner].take(index, count, turn == 0)) >= 0; ++done) {
        const auto [launch, task] = wave.task_at(owner, place);
        if (!worker || launch != current) worker.emplace(*launch, run_, thread);
        current = launch;
        worker->run_task(task);
      }
      if (done > 0 && finished_.fetch_add(done, std::memory_order_acq_rel) + done == tasks_at_end)
        ended_.store(index + 1, std::memory_order_release);
    }
  }

  std::span<const Wave> waves_;
  const RunState& run_;
  std::vector<TaskQueue> queues_;
  alignas(kCacheLine) std::atomic<int64_t> finished_ = 0;  // tasks of the waves that are shared
  alignas(kCacheLine) std::atomic<int64_t> ended_ = 0;     // waves
};

}  // namespace

void run_in_order(std::span<const Part> parts, const RunState& run) {
  llvm::SmallVector<Wave, 32> waves;
  int threads = 1;
  while (!parts.empty()) {
    const Wave wave = first_wave(parts, run.threads);
    parts = parts.subspan(wave.parts.size());
    threads = std::max(threads, wave.threads);
    threads == 1 ? run_alone(wave, run) : waves.push_back(wave);
  }
  if (waves.empty()) return;
  Region region(waves, run, threads);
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
