// Learns, through the store that the ranks share, whether the job has failed and why.
#pragma once

#include <torch/csrc/distributed/c10d/Store.hpp>

#include <chrono>
#include <condition_variable>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

namespace quickmatch::bridge {

using Seconds = std::chrono::duration<double>;

// Measures only the time for which this process was running: a job that is suspended and resumed
// must not take its ranks for dead. Call `elapsed` at least once a second.
class Stopwatch {
 public:
  Seconds elapsed();

 private:
  std::chrono::steady_clock::time_point last_ = std::chrono::steady_clock::now();
  Seconds total_{0};
};

// A thread beats for this rank, and listens for the next one's beats and for a notice of failure.
// It alone uses the store, whose calls hang when a link is cut, and it needs no interpreter lock,
// so a rank that is merely busy is never taken for dead. A Watch is never destroyed.
class Watch {
 public:
  // A rank that is silent for `patience` has failed.
  Watch(c10d::Store& store, int rank, int size, Seconds patience);

  int rank() const { return rank_; }
  Seconds patience() const { return patience_; }

  // Why the job has failed. It stays so, and the first cause that reaches the store wins.
  std::optional<std::string> failure() const;
  // Grows for as long as the store answers.
  int64_t rounds() const;

  // Fails the job, and returns the cause that stands. This waits a moment at most.
  std::string report(const std::string& cause);
  // Likewise for a broken connection, which is blamed on whichever suspect turns out to be gone.
  std::string investigate(const std::vector<int>& suspects, const std::string& symptom);

  // Whether all of `ranks` have asked about `name`. The job fails if one leaves instead.
  bool has_met(const std::string& name, const std::vector<int>& ranks);

  // Says that this rank will issue no more collectives. The thread listens on until `stop`.
  void leave();
  void stop();

 private:
  struct Meeting {
    std::string name;
    std::vector<int> ranks;
    bool is_complete = false;
  };
  // What the thread is asked to do.
  struct Orders {
    std::string notice;
    std::vector<int> suspects;
    std::optional<Meeting> meeting;
    bool leave = false;
    bool stop = false;
  };
  class Patrol;

  void run(c10d::Store& store, int size);
  template <typename Change, typename Done>
  void order(Change change, Seconds wait, Done done);

  const int rank_;
  const Seconds patience_;

  mutable std::mutex mutex_;
  std::condition_variable changed_;
  Orders orders_;
  bool has_new_orders_ = false;
  std::optional<std::string> failure_;
  int64_t rounds_ = 0;
  bool has_left_ = false;
  bool has_stopped_ = false;
};

std::string first_line(const std::exception& error);
std::string exited_early(int rank);

}  // namespace quickmatch::bridge
