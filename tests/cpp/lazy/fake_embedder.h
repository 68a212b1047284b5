// An embedder whose backend is the reference interpreter, with counters and faults for the tests.
#pragma once

#include <atomic>
#include <limits>
#include <mutex>
#include <vector>

#include "lazy/embedder.h"

namespace quickmatch::lazy {

// Its backend poisons a donated buffer after the run, so that any later read of it throws.
class FakeEmbedder final : public Embedder, Backend {
 public:
  struct State {
    std::atomic<int> compilations = 0;
    std::atomic<int> runs = 0;
    std::atomic<int> donations = 0;
    std::atomic<int64_t> output_bytes = 0;  // of the last run that succeeded
    // A run of a graph with a larger value throws OutOfMemory.
    std::atomic<int64_t> max_value_bytes = std::numeric_limits<int64_t>::max();
    // The next run is slow enough to poll for signals, and is interrupted by a KeyboardInterrupt.
    std::atomic<bool> has_signal = false;

    int break_even_runs = 0;  // above zero, it declines the graphs that it may
    int threads = 1;
    bool is_profiling = false;
    std::vector<std::string> profile;  // "+name" and "-name"
  };
  struct KeyboardInterrupt : std::exception {};
  // What `with_context` makes of an error.
  struct Attributed : std::runtime_error {
    using std::runtime_error::runtime_error;
  };

  // Executables stay in the engine's cache and refer to their backend, so there is only one.
  static FakeEmbedder& instance();
  // Stands for the GIL. A thread holds it while it has an InterpreterLock.
  class InterpreterLock {
   public:
    InterpreterLock();
    ~InterpreterLock();
    InterpreterLock(const InterpreterLock&) = delete;
    InterpreterLock& operator=(const InterpreterLock&) = delete;
    static bool is_held();
  };

  State* state = nullptr;

  Backend& backend() override { return *this; }
  void* release_interpreter() override;
  void restore_interpreter(void* released) override;
  void check_signals() override;
  int32_t source_line() override { return -1; }
  std::string describe_line(int32_t site) override { return "line " + std::to_string(site); }
  bool is_profiling() override { return state->is_profiling; }
  std::unique_ptr<ProfilerRange> open_range(const std::function<std::string()>& name,
                                            bool is_users) override;
  std::exception_ptr with_context(const std::exception_ptr& error,
                                  const std::string& context) override;
  std::exception_ptr shareable(const std::exception_ptr& error) override { return error; }
  void warn(const std::string& message) override;

 private:
  BufferRef upload(const void* data, const Type& type) override;
  BufferRef adopt(HostMemory data, const Type& type) override { return upload(data.get(), type); }
  std::shared_ptr<const Executable> compile(Graph graph) override;
  int host_threads() const override { return state->threads; }
};

}  // namespace quickmatch::lazy
