// What the lazy engine needs from the program that it runs in. The bridge implements this for
// PyTorch and Python, and the tests implement it on the reference interpreter.
#pragma once

#include <exception>
#include <functional>
#include <memory>
#include <string>

#include "backend/backend.h"

namespace quickmatch::lazy {

// Stops a run and leaves its calls pending. `cause` is what the caller of the flush gets.
struct Interrupted : std::exception {
  explicit Interrupted(std::exception_ptr cause)
      : cause(std::move(cause)) {}  // NOLINT(bugprone-throw-keyword-missing)
  std::exception_ptr cause;
};

// A named interval in a profile. It ends when this object is destroyed.
class ProfilerRange {
 public:
  virtual ~ProfilerRange() = default;
};

// Any thread may call these functions, and never does so with the engine's mutex held.
class Embedder {
 public:
  virtual ~Embedder() = default;

  virtual Backend& backend() = 0;

  // Releases the interpreter's lock (Python's GIL) if this thread holds it. Returns what
  // `restore_interpreter` needs to take the lock again, or null if it was not held.
  virtual void* release_interpreter() = 0;
  virtual void restore_interpreter(void* state) = 0;
  // Runs the handlers of pending signals, and throws Interrupted if one of them raises.
  virtual void check_signals() = 0;

  // A number for the line of the user's code that this thread is running, or -1.
  virtual int32_t source_line() = 0;
  virtual std::string describe_line(int32_t site) = 0;

  virtual bool is_profiling() = 0;
  // Null if no profiler records this thread. `name` is called only if one does. A range that
  // `is_users` is shown as if the program had opened it.
  virtual std::unique_ptr<ProfilerRange> open_range(const std::function<std::string()>& name,
                                                    bool is_users) = 0;

  // `error` as the user should see it, with `context` added to its message where possible.
  virtual std::exception_ptr with_context(const std::exception_ptr& error,
                                          const std::string& context) = 0;
  // An exception like `error` that can be thrown many times and destroyed on any thread, which is
  // not true of one that wraps a Python exception.
  virtual std::exception_ptr shareable(const std::exception_ptr& error) = 0;
  virtual void warn(const std::string& message) = 0;
};

// Call this before any other function of the engine. `instance` must outlive all use of the engine.
void set_embedder(Embedder* instance);
Embedder& embedder();

}  // namespace quickmatch::lazy
