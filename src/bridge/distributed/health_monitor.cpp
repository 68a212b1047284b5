#include "bridge/distributed/health_monitor.h"

#include <algorithm>
#include <map>
#include <thread>

#include "support/errors.h"

namespace quickmatch::bridge {
namespace {

constexpr Seconds kTick(0.25);
constexpr Seconds kMeetingTick(0.01);
constexpr Seconds kSuspectPatience(2);  // once a connection has broken
constexpr Seconds kOrderPatience(3);

// The launcher writes this key too.
const char* const kFailure = "failure";
const char* const kLeavers = "leavers";
// A rank's beats are counted up from zero, and one that leaves takes this from its count.
constexpr int64_t kFarewell = int64_t{1} << 60;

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

// The thread's side: all that it does with the store.
class Watch::Patrol {
 public:
  Patrol(c10d::Store& store, int rank, int size, Seconds patience)
      : store_(store), rank_(rank), size_(size), patience_(patience), next_((rank + 1) % size) {}

  // Returns the job's failure, if it has one.
  std::optional<std::string> round(Orders& orders) {
    if (!orders.notice.empty()) return post(orders.notice);
    store_.add(beats_key(rank_), 1);
    if (orders.leave && !std::exchange(has_left_, true)) {
      store_.add(beats_key(rank_), -kFarewell);
      store_.add(kLeavers, 1);
    }
    if (store_.check({kFailure})) return store_.get_to_str(kFailure);

    while (next_ != rank_ && listen(next_).beats < 0) next_ = (next_ + 1) % size_;
    if (next_ != rank_ && is_silent(next_, patience_)) {
      return post(join_text("rank ", next_, " has been silent for ", patience_.count(),
                            " seconds: its host is down, or its link is cut"));
    }
    for (const int suspect : orders.suspects) {
      if (listen(suspect).beats < 0) return post(exited_early(suspect));
      if (is_silent(suspect, kSuspectPatience)) {
        return post(join_text("rank ", suspect, " has crashed or was killed"));
      }
    }
    return orders.meeting && !orders.meeting->is_complete ? attend(*orders.meeting) : std::nullopt;
  }

 private:
  struct Pulse {
    int64_t beats = 0;
    Stopwatch since;
  };

  std::string post(const std::string& cause) { return store_.compareSet(kFailure, "", cause); }

  const Pulse& listen(int rank) {
    Pulse& pulse = pulses_[rank];
    const int64_t beats = store_.add(beats_key(rank), 0);
    if (beats != pulse.beats) pulse = {beats, {}};
    return pulse;
  }

  // A rank that has yet to join is only slow.
  bool is_silent(int rank, Seconds patience) {
    Pulse& pulse = pulses_[rank];
    return pulse.beats > 0 && pulse.since.elapsed() > patience;
  }

  std::optional<std::string> attend(Meeting& meeting) {
    const bool arrives = std::exchange(attended_, meeting.name) != meeting.name;
    const int64_t present = store_.add("meetings/" + meeting.name, arrives ? 1 : 0);
    meeting.is_complete = present == std::ssize(meeting.ranks);
    if (meeting.is_complete || store_.add(kLeavers, 0) == 0) return std::nullopt;
    for (const int rank : meeting.ranks) {
      if (listen(rank).beats < 0) return post(exited_early(rank));
    }
    return std::nullopt;
  }

  c10d::Store& store_;
  const int rank_;
  const int size_;
  const Seconds patience_;
  int next_;
  std::map<int, Pulse> pulses_;
  std::string attended_;
  bool has_left_ = false;
};

Watch::Watch(c10d::Store& store, int rank, int size, Seconds patience)
    : rank_(rank), patience_(patience) {
  // Its connection is never closed, since that might race with the end of the process.
  std::thread([this, own = store.clone().release(), size] { run(*own, size); }).detach();
}

void Watch::run(c10d::Store& store, int size) {
  Patrol patrol(store, rank_, size, patience_);
  std::unique_lock lock(mutex_);
  while (!failure_ && !orders_.stop) {
    Orders orders = orders_;
    has_new_orders_ = false;
    lock.unlock();
    std::optional<std::string> failure;
    try {
      failure = patrol.round(orders);
    } catch (const std::exception& error) {
      failure = "the launcher or host that served the job's store is gone: " + first_line(error);
    }
    lock.lock();
    if (!failure_) failure_ = std::move(failure);
    if (orders.meeting && orders.meeting->name == orders_.meeting->name) {
      orders_.meeting = orders.meeting;
    }
    has_left_ = orders.leave;
    ++rounds_;
    changed_.notify_all();
    const bool is_meeting = orders_.meeting && !orders_.meeting->is_complete;
    changed_.wait_for(lock, is_meeting ? kMeetingTick : kTick,
                      [&] { return has_new_orders_ || failure_; });
  }
  has_stopped_ = true;
  changed_.notify_all();
}

template <typename Change, typename Done>
void Watch::order(Change change, Seconds wait, Done done) {
  std::unique_lock lock(mutex_);
  change(orders_);
  has_new_orders_ = true;
  changed_.notify_all();
  changed_.wait_for(lock, wait, done);
}

std::optional<std::string> Watch::failure() const {
  const std::scoped_lock lock(mutex_);
  return failure_;
}

int64_t Watch::rounds() const {
  const std::scoped_lock lock(mutex_);
  return rounds_;
}

std::string Watch::report(const std::string& cause) {
  order([&](Orders& orders) { orders.notice = cause; }, kOrderPatience,
        [&] { return failure_.has_value(); });
  const std::scoped_lock lock(mutex_);
  if (!failure_) failure_ = cause;
  return *failure_;
}

std::string Watch::investigate(const std::vector<int>& suspects, const std::string& symptom) {
  order([&](Orders& orders) { orders.suspects = suspects; }, kSuspectPatience + kOrderPatience,
        [&] { return failure_.has_value(); });
  return report(symptom);
}

bool Watch::has_met(const std::string& name, const std::vector<int>& ranks) {
  std::unique_lock lock(mutex_);
  if (!orders_.meeting || orders_.meeting->name != name) {
    orders_.meeting = {name, ranks};
    has_new_orders_ = true;
    changed_.notify_all();
  }
  changed_.wait_for(lock, kTick);
  return orders_.meeting->is_complete;
}

void Watch::leave() {
  order([](Orders& orders) { orders.leave = true; }, kOrderPatience,
        [&] { return has_left_ || failure_; });
}

void Watch::stop() {
  order([](Orders& orders) { orders.stop = true; }, kOrderPatience,
        [&] { return has_stopped_ || failure_; });
}

}  // namespace quickmatch::bridge
