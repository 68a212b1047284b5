// Reports each run of a graph to an observer, for explain() and the debug settings, and to the
// embedder's profiler.
#pragma once

#include <chrono>

#include "lazy/embedder.h"
#include "lazy/flush_policy.h"
#include "lazy/trace/subtrace.h"

namespace quickmatch::lazy {

// One call of `execute`, with times from the steady clock.
struct GraphRun {
  using Time = std::chrono::steady_clock::time_point;
  struct Kernel {
    std::vector<int32_t> calls;  // positions in the expanded trace
    std::vector<int32_t> producers;
    Time begin;
    Time end;
    TaskTimes tasks;
  };

  ExpandedTrace expanded;
  Route route;
  FlushCause cause;
  Time begin;
  Time ready;  // compiled, or found in the cache
  Time end;
  int64_t executable = 0;  // the same for all runs of one executable
  bool was_compiled = false;
  bool is_postponed = false;  // it ran as fallbacks, because it would be slow to compile
  bool has_failed = true;
  std::vector<Kernel> kernels;
};

// Its functions are called on any thread, with no lock held. Only `site` may throw.
class Observer {
 public:
  virtual ~Observer() = default;
  // A number that identifies the line of the user's code that this thread is running.
  virtual int32_t site() = 0;
  // A fallback ran at once, outside any graph.
  virtual void ran_at_once(std::string_view operation, std::string_view reason) = 0;
  virtual void ran(const GraphRun& run) = 0;
  virtual bool wants_task_times() const { return false; }
};

// Null while there is none. An observer is never destroyed while the engine may be in use.
std::atomic<Observer*>& observer();

// For TracedCall::site: the site that this thread has pinned, or else the observer's, or else -1.
int32_t current_site();
void pin_site(int32_t site);

// Times one run and its kernels, and reports to the observer when it is destroyed.
class RunRecorder final : public KernelObserver {
 public:
  static bool is_wanted() { return observer().load() != nullptr || embedder().is_profiling(); }

  RunRecorder(const Trace& trace, Calls calls, std::span<const Usage> usage, Route route);
  ~RunRecorder() override;
  RunRecorder(const RunRecorder&) = delete;
  RunRecorder& operator=(const RunRecorder&) = delete;

  void start(int64_t executable, bool was_compiled, bool is_postponed);
  void succeed() { run_.has_failed = false; }

  TaskTimes* begin(std::span<const int32_t> origins, std::span<const int32_t> producers) override;
  void end() override;

 private:
  void reopen_ranges(uint16_t range);

  GraphRun run_;
  bool is_in_kernel_ = false;
  std::unique_ptr<ProfilerRange> phase_;
  uint16_t range_ = 0;
  std::vector<std::unique_ptr<ProfilerRange>> reopened_;
  std::unique_ptr<ProfilerRange> kernel_;
};

}  // namespace quickmatch::lazy
