#include "bridge/device/process.h"

#include <pthread.h>
#include <pybind11/pybind11.h>
#include <unistd.h>

#include <chrono>

#include "lazy/recovery.h"

namespace quickmatch::bridge {
namespace {

using Clock = std::chrono::steady_clock;

// Taking the interpreter's lock can stall a run for milliseconds, so short runs never do.
constexpr std::chrono::milliseconds kSignalInterval(50);
constexpr std::chrono::seconds kExitPatience(10);

struct Process {
  std::mutex mutex;
  std::condition_variable changed;
  int busy_threads = 0;
  int forks = 0;  // under way
  std::atomic<bool> exiting = false;
};

// Never destroyed: daemon threads may outlive the static destructors.
Process& process() {
  static auto* const instance = new Process;
  return *instance;
}

thread_local int busy_depth = 0;
thread_local bool is_exiting_thread = false;

bool is_main_thread() { return gettid() == getpid(); }

void leave_busy() {
  const std::scoped_lock lock(process().mutex);
  --process().busy_threads;
  process().changed.notify_all();
}

[[noreturn]] void park_until_exit() {
  if (busy_depth > 0) leave_busy();
  for (;;) pause();
}

// A finalizing Python ends a daemon thread by unwinding it when it next takes the interpreter's
// lock. PyTorch takes that lock in a destructor after each call, so the process would abort.
void park_threads_that_python_ends() {
  static const std::terminate_handler previous = std::set_terminate([] {
    if (Py_IsInitialized() == 0 && !is_main_thread() && !std::current_exception())
      park_until_exit();
    previous();
  });
}

// After Python has finalized and before the libraries' static destructors run.
void stop_other_threads() {
  is_exiting_thread = true;
  std::unique_lock lock(process().mutex);
  process().exiting = true;
  process().changed.wait_for(lock, kExitPatience, [] { return process().busy_threads == 0; });
}

void check_signals() {
  const pybind11::gil_scoped_acquire lock;
  if (PyErr_CheckSignals() != 0) {
    throw Interrupted(std::make_exception_ptr(pybind11::error_already_set()));
  }
}

}  // namespace

std::mutex& device_mutex() { return process().mutex; }
std::condition_variable& device_changed() { return process().changed; }

Busy::Busy() {
  if (Py_IsInitialized() != 0 && PyGILState_Check() != 0) interpreter_state_ = PyEval_SaveThread();
  if (busy_depth++ > 0) return;
  std::unique_lock lock(process().mutex);
  process().changed.wait(
      lock, [] { return process().forks == 0 && (!process().exiting || is_exiting_thread); });
  ++process().busy_threads;
}

Busy::~Busy() {
  if (--busy_depth == 0) leave_busy();
  if (interpreter_state_ != nullptr)
    PyEval_RestoreThread(static_cast<PyThreadState*>(interpreter_state_));
}

RunOptions interruptible() {
  return {[next_check = Clock::now() + kSignalInterval]() mutable {
    if (process().exiting && !is_exiting_thread) park_until_exit();
    if (Clock::now() < next_check) return;
    if (is_main_thread() && Py_IsInitialized() != 0) check_signals();
    next_check = Clock::now() + kSignalInterval;
  }};
}

void install_process_hooks() {
  park_threads_that_python_ends();
  Py_AtExit(stop_other_threads);
  pthread_atfork([] { process().mutex.lock(); }, [] { process().mutex.unlock(); },
                 [] {
                   // Its waiters were threads that the child does not have.
                   std::construct_at(&process().changed);
                   process().forks = 0;
                   process().mutex.unlock();
                 });
}

void before_fork() {
  const pybind11::gil_scoped_release released;
  std::unique_lock lock(process().mutex);
  ++process().forks;
  process().changed.wait(lock, [] { return process().busy_threads == (busy_depth > 0 ? 1 : 0); });
}

void after_fork() {
  const std::scoped_lock lock(process().mutex);
  --process().forks;
  process().changed.notify_all();
}

}  // namespace quickmatch::bridge
