// Finds out whether the job has failed, and why, through the key-value store that the ranks share.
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

// Measures only the time for which this process was running, so that a job that is suspended and
// resumed does not declare its ranks dead. Call `elapsed` at least once a second.
class Stopwatch {
 public:
  Seconds elapsed();

 private:
  std::chrono::steady_clock::time_point last_ = std::chrono::steady_clock::now();
  Seconds total_{0};
};

// A thread sends this rank's heartbeats, and watches for the next rank's and for a report of
// failure. Only that thread uses the store, whose calls hang when a link is down. It never needs
// the GIL, so a rank that is merely busy is not declared dead. A HealthMonitor is never destroyed.
class HealthMonitor {
 public:
  // A rank that sends no heartbeat for `heartbeat_timeout` has failed.
  HealthMonitor(c10d::Store& store, int rank, int size, Seconds heartbeat_timeout);

  int rank() const { return rank_; }
  Seconds heartbeat_timeout() const { return heartbeat_timeout_; }

  // Why the job has failed, if it has. The first cause to reach the store wins, and never changes.
  std::optional<std::string> failure() const;
  // Grows for as long as the store answers.
  int64_t rounds() const;

  // Fails the job, and returns the cause that won. This waits three seconds at most.
  std::string report(const std::string& cause);
  // The same for a broken connection, which is blamed on whichever suspect turns out to be gone.
  std::string investigate(const std::vector<int>& suspects, const std::string& symptom);

  // Whether all of `ranks` have reached the rendezvous `name`. The job fails if one leaves instead.
  bool has_met(const std::string& name, const std::vector<int>& ranks);

  // Announces that this rank will issue no more collectives. The thread runs on until `stop`.
  void leave();
  void stop();

 private:
  struct Rendezvous {
    std::string name;
    std::vector<int> ranks;
    bool is_complete = false;
  };
  // What the thread is asked to do.
  struct Requests {
    std::string failure_report;
    std::vector<int> suspects;
    std::optional<Rendezvous> rendezvous;
    bool leave = false;
    bool stop = false;
  };
  class StoreClient;

  void run(c10d::Store& store, int size);
  template <typename Change, typename Done>
  void request(Change change, Seconds wait, Done done);

  const int rank_;
  const Seconds heartbeat_timeout_;

  mutable std::mutex mutex_;
  std::condition_variable changed_;
  Requests requests_;
  bool has_new_requests_ = false;
  std::optional<std::string> failure_;
  int64_t rounds_ = 0;
  bool has_left_ = false;
  bool has_stopped_ = false;
};

std::string first_line(const std::exception& error);
std::string exited_early(int rank);

}  // namespace quickmatch::bridge
