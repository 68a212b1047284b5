#include "bridge/distributed/health_monitor.h"

#include <algorithm>
#include <map>
#include <thread>

#include "support/errors.h"

namespace quickmatch::bridge {
namespace {

constexpr Seconds kTick(0.25);
constexpr Seconds kRendezvousTick(0.01);
constexpr Seconds kSuspectTimeout(2);  // once a connection has broken
constexpr Seconds kRequestTimeout(3);

// The launcher writes this key too.
const char* const kFailure = "failure";
const char* const kLeavers = "leavers";
// A rank's heartbeats count up from zero. A rank that leaves subtracts this, to make them negative.
constexpr int64_t kLeftOffset = int64_t{1} << 60;

std::string beats_key(int rank) { return join_text("beats/", rank); }

}  // namespace

Seconds Stopwatch::elapsed() {
  const auto now = std::chrono::steady_clock::now();
  return total_ += std::min<Seconds>(now - std::exchange(last_, now), Seconds(1));
}

std::string first_line(const std::exception& error) {
  const std::string_view text = error.what();
  return std::string(text.substr(0, text.find('\n')));
}

std::string exited_early(int rank) {
  return join_text("rank ", rank, " has finished, and never issued this collective");
}

// Everything that the monitor's thread does with the store.
class HealthMonitor::StoreClient {
 public:
  StoreClient(c10d::Store& store, int rank, int size, Seconds heartbeat_timeout)
      : store_(store),
        rank_(rank),
        size_(size),
        heartbeat_timeout_(heartbeat_timeout),
        next_((rank + 1) % size) {}

  // Returns the job's failure, if it has one.
  std::optional<std::string> round(Requests& requests) {
    if (!requests.failure_report.empty()) return post(requests.failure_report);
    store_.add(beats_key(rank_), 1);
    if (requests.leave && !std::exchange(has_left_, true)) {
      store_.add(beats_key(rank_), -kLeftOffset);
      store_.add(kLeavers, 1);
    }
    if (store_.check({kFailure})) return store_.get_to_str(kFailure);

    while (next_ != rank_ && read_heartbeat(next_).beats < 0) next_ = (next_ + 1) % size_;
    if (next_ != rank_ && is_silent(next_, heartbeat_timeout_)) {
      return post(join_text("rank ", next_, " has been silent for ", heartbeat_timeout_.count(),
                            " seconds: its host is down, or its link is cut"));
    }
    for (const int suspect : requests.suspects) {
      if (read_heartbeat(suspect).beats < 0) return post(exited_early(suspect));
      if (is_silent(suspect, kSuspectTimeout)) {
        return post(join_text("rank ", suspect, " has crashed or was killed"));
      }
    }
    return requests.rendezvous && !requests.rendezvous->is_complete ? join(*requests.rendezvous)
                                                                    : std::nullopt;
  }

 private:
  struct Heartbeat {
    int64_t beats = 0;
    Stopwatch since;
  };

  std::string post(const std::string& cause) { return store_.compareSet(kFailure, "", cause); }

  const Heartbeat& read_heartbeat(int rank) {
    Heartbeat& heartbeat = heartbeats_[rank];
    const int64_t beats = store_.add(beats_key(rank), 0);
    if (beats != heartbeat.beats) heartbeat = {beats, {}};
    return heartbeat;
  }

  // A rank that has not yet joined is slow, not dead.
  bool is_silent(int rank, Seconds heartbeat_timeout) {
    Heartbeat& heartbeat = heartbeats_[rank];
    return heartbeat.beats > 0 && heartbeat.since.elapsed() > heartbeat_timeout;
  }

  std::optional<std::string> join(Rendezvous& rendezvous) {
    const bool arrives = std::exchange(joined_, rendezvous.name) != rendezvous.name;
    const int64_t present = store_.add("meetings/" + rendezvous.name, arrives ? 1 : 0);
    rendezvous.is_complete = present == std::ssize(rendezvous.ranks);
    if (rendezvous.is_complete || store_.add(kLeavers, 0) == 0) return std::nullopt;
    for (const int rank : rendezvous.ranks) {
      if (read_heartbeat(rank).beats < 0) return post(exited_early(rank));
    }
    return std::nullopt;
  }

  c10d::Store& store_;
  const int rank_;
  const int size_;
  const Seconds heartbeat_timeout_;
  int next_;
  std::map<int, Heartbeat> heartbeats_;
  std::string joined_;
  bool has_left_ = false;
};

HealthMonitor::HealthMonitor(c10d::Store& store, int rank, int size, Seconds heartbeat_timeout)
    : rank_(rank), heartbeat_timeout_(heartbeat_timeout) {
  // Its connection is never closed, since that might race with the end of the process.
  std::thread([this, own = store.clone().release(), size] { run(*own, size); }).detach();
}

void HealthMonitor::run(c10d::Store& store, int size) {
  StoreClient client(store, rank_, size, heartbeat_timeout_);
  std::unique_lock lock(mutex_);
  while (!failure_ && !requests_.stop) {
    Requests requests = requests_;
    has_new_requests_ = false;
    lock.unlock();
    std::optional<std::string> failure;
    try {
      failure = client.round(requests);
    } catch (const std::exception& error) {
      failure = "the launcher or host that served the job's store is gone: " + first_line(error);
    }
    lock.lock();
    if (!failure_) failure_ = std::move(failure);
    if (requests.rendezvous && requests.rendezvous->name == requests_.rendezvous->name) {
      requests_.rendezvous = requests.rendezvous;
    }
    has_left_ = requests.leave;
    ++rounds_;
    changed_.notify_all();
    const bool is_waiting = requests_.rendezvous && !requests_.rendezvous->is_complete;
    changed_.wait_for(lock, is_waiting ? kRendezvousTick : kTick,
                      [&] { return has_new_requests_ || failure_; });
  }
  has_stopped_ = true;
  changed_.notify_all();
}

template <typename Change, typename Done>
void HealthMonitor::request(Change change, Seconds wait, Done done) {
  std::unique_lock lock(mutex_);
  change(requests_);
  has_new_requests_ = true;
  changed_.notify_all();
  changed_.wait_for(lock, wait, done);
}

std::optional<std::string> HealthMonitor::failure() const {
  const std::scoped_lock lock(mutex_);
  return failure_;
}

int64_t HealthMonitor::rounds() const {
  const std::scoped_lock lock(mutex_);
  return rounds_;
}

std::string HealthMonitor::report(const std::string& cause) {
  request([&](Requests& requests) { requests.failure_report = cause; }, kRequestTimeout,
          [&] { return failure_.has_value(); });
  const std::scoped_lock lock(mutex_);
  if (!failure_) failure_ = cause;
  return *failure_;
}

std::string HealthMonitor::investigate(const std::vector<int>& suspects,
                                       const std::string& symptom) {
  request([&](Requests& requests) { requests.suspects = suspects; },
          kSuspectTimeout + kRequestTimeout, [&] { return failure_.has_value(); });
  return report(symptom);
}

bool HealthMonitor::has_met(const std::string& name, const std::vector<int>& ranks) {
  std::unique_lock lock(mutex_);
  if (!requests_.rendezvous || requests_.rendezvous->name != name) {
    requests_.rendezvous = {name, ranks};
    has_new_requests_ = true;
    changed_.notify_all();
  }
  changed_.wait_for(lock, kTick);
  return requests_.rendezvous->is_complete;
}

void HealthMonitor::leave() {
  request([](Requests& requests) { requests.leave = true; }, kRequestTimeout,
          [&] { return has_left_ || failure_; });
}

void HealthMonitor::stop() {
  request([](Requests& requests) { requests.stop = true; }, kRequestTimeout,
          [&] { return has_stopped_ || failure_; });
}

}  // namespace quickmatch::bridge
