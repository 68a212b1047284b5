// Shows what the device does to whoever watches: explain(), the debug settings, and PyTorch's
// profiler.
#pragma once

#include <ATen/record_function.h>

#include <chrono>

#include "lazy/flush_policy.h"
#include "lazy/subtrace.h"

namespace quickmatch::bridge {

// One call of `execute`, with times from the steady clock.
struct GraphRun {
  using Time = std::chrono::steady_clock::time_point;
  struct Kernel {
    std::vector<int32_t> calls;  // positions among the steps
    std::vector<int32_t> producers;
    Time begin;
    Time end;
  };

  Expanded steps;
  Route route;
  Cause cause;
  Time begin;
  Time ready;  // to run
  Time end;
  int64_t program = 0;  // the same for all runs of one executable
  bool was_compiled = false;
  bool has_failed = true;
  std::vector<Kernel> kernels;
};

// It is called with no lock held, on any thread. Only `site` may throw.
class Watcher {
 public:
  virtual ~Watcher() = default;
  // A number for the user's source line that this thread is at.
  virtual int32_t site() = 0;
  virtual void ran_at_once(std::string_view operation, std::string_view reason) = 0;
  virtual void ran(const GraphRun& run) = 0;
};

// Null while nobody watches. A watcher is never destroyed.
std::atomic<Watcher*>& watcher();

// For Step::site: the one that this thread has pinned, or else the watcher's, or else -1.
int32_t current_site();
void pin_site(int32_t site);

// Follows one run, and tells the watcher when it is destroyed.
class RunWatch final : public KernelObserver {
 public:
  static bool is_wanted() { return watcher().load() != nullptr || at::hasCallbacks(); }

  RunWatch(const Trace& trace, Steps steps, std::span<const Usage> usage, Route route);
  ~RunWatch() override;
  RunWatch(const RunWatch&) = delete;
  RunWatch& operator=(const RunWatch&) = delete;

  void start(int64_t program, bool was_compiled);
  void succeed() { run_.has_failed = false; }

  void begin(std::span<const int32_t> origins, std::span<const int32_t> producers) override;
  void end() override;

 private:
  GraphRun run_;
  std::optional<at::RecordFunction> phase_;
  std::optional<at::RecordFunction> kernel_;
};

}  // namespace quickmatch::bridge
