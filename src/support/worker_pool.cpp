#include "support/worker_pool.h"

#include <unistd.h>

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <deque>
#include <exception>
#include <mutex>
#include <system_error>
#include <thread>
#include <utility>

#include "support/spin.h"

namespace quickmatch {
namespace {

using Clock = std::chrono::steady_clock;

// Longer than the gaps within a stream of work, since waking a thread takes tens of microseconds.
constexpr std::chrono::milliseconds kSpinTime(2);

thread_local void* current_state = nullptr;

}  // namespace

class WorkerPool::State {
 public:
  explicit State(int size) : size(size) {}

  void serve(bool takes_jobs) {
    const auto has_job = [&] { return takes_jobs && unfinished_jobs > 0; };
    const auto is_wanted = [&] { return unclaimed_ > 0 || has_job() || is_closed_; };
    while (!is_closed_ || has_job()) {
      if (has_job()) run_job();
      help();
      const Clock::time_point deadline = Clock::now() + kSpinTime;
      for (unsigned turns = 0; !is_wanted(); spin(turns)) {
        if (turns % 128 != 0 || Clock::now() < deadline) continue;
        std::unique_lock lock(mutex_);
        ++sleepers_;
        wake_.wait(lock, is_wanted);
        --sleepers_;
        break;
      }
    }
  }

  void post(std::function<void()> job) {
    {
      const std::scoped_lock lock(mutex_);
      jobs_.push_back(std::move(job));
    }
    ++unfinished_jobs;
    wake();
  }

  // The caller takes the first share, and then any that no other thread has come for.
  void run(int count, const std::function<void(int)>& work) {
    work_ = &work;
    count_ = count;
    unfinished_ = count;
    unclaimed_ = count - 1;
    wake();
    run_share(0);
    help();
    spin_until([&] { return unfinished_ <= 0; });
    if (error_) std::rethrow_exception(std::exchange(error_, nullptr));
  }

  void help() {
    for (int left = unclaimed_; left > 0; left = unclaimed_) {
      if (unclaimed_.compare_exchange_weak(left, left - 1)) run_share(count_ - left);
    }
  }

  void close() {
    is_closed_ = true;
    wake();
  }

  const int size;
  const int pid = getpid();
  std::atomic<int> unfinished_jobs = 0;

 private:
  void wake() {
    if (sleepers_ == 0) return;
    const std::scoped_lock lock(mutex_);
    wake_.notify_all();
  }

  void run_job() {
    std::unique_lock lock(mutex_);
    std::function<void()> job = std::move(jobs_.front());
    jobs_.pop_front();
    lock.unlock();
    current_state = this;
    job();
    job = nullptr;
    --unfinished_jobs;
  }

  void run_share(int index) {
    try {
      (*work_)(index);
    } catch (...) {
      const std::scoped_lock lock(mutex_);
      error_ = std::current_exception();
    }
    --unfinished_;
  }

  std::mutex mutex_;
  std::condition_variable wake_;
  std::deque<std::function<void()>> jobs_;
  std::atomic<int> sleepers_ = 0;
  std::atomic<bool> is_closed_ = false;

  // The current parallel loop.
  const std::function<void(int)>* work_ = nullptr;
  int count_ = 0;
  std::atomic<int> unclaimed_ = 0;
  std::atomic<int> unfinished_ = 0;
  std::exception_ptr error_;
};

WorkerPool::WorkerPool(int size) : state_(std::make_shared<State>(size)) {
  try {
    for (int index = 1; index < size; ++index) {
      std::thread([state = state_, index] { state->serve(index == 1); }).detach();
    }
  } catch (const std::system_error&) {
    state_->close();
    throw;
  }
}

WorkerPool::~WorkerPool() {
  if (is_alive()) state_->close();
}

int WorkerPool::size() const { return state_->size; }

bool WorkerPool::is_alive() const { return state_->pid == getpid(); }

void WorkerPool::post(std::function<void()> job) { state_->post(std::move(job)); }

void WorkerPool::finish_jobs(const std::function<void()>& poll) {
  if (!is_alive()) return;
  for (unsigned turns = 0; state_->unfinished_jobs > 0; spin(turns)) {
    state_->help();
    if (poll && turns % 1024 == 0) poll();
  }
}

WorkerPool::Scope::Scope(const WorkerPool* pool)
    : outer_(std::exchange(current_state, pool != nullptr ? pool->state_.get() : nullptr)) {}

WorkerPool::Scope::~Scope() { current_state = outer_; }

int WorkerPool::current_size() {
  return current_state != nullptr ? static_cast<State*>(current_state)->size : 0;
}

void WorkerPool::run(int count, const std::function<void(int)>& work) {
  if (count > 0) static_cast<State*>(current_state)->run(count, work);
}

}  // namespace quickmatch
