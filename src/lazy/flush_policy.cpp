#include "lazy/flush_policy.h"

#include <algorithm>
#include <atomic>
#include <utility>

#include "support/errors.h"

namespace quickmatch::bridge {
namespace {

constexpr int64_t kStretchCalls = 4096;
constexpr int64_t kStretchBytes = int64_t{64} << 20;
constexpr int64_t kMostStretches = 16;

std::atomic<Cuts> default_policy = Cuts::AsNeeded;
thread_local std::optional<Cuts> thread_policy;
thread_local Cause thread_cause;

}  // namespace

Cuts cuts() { return thread_policy.value_or(default_policy.load(std::memory_order_relaxed)); }

void set_default_cuts(Cuts policy) { default_policy = policy; }

std::optional<Cuts> set_thread_cuts(std::optional<Cuts> policy) {
  return std::exchange(thread_policy, policy);
}

Because::Because(const Cause& cause) : is_outermost_(thread_cause.what.empty()) {
  if (is_outermost_) thread_cause = cause;
}

Because::~Because() {
  if (is_outermost_) thread_cause = {};
}

const Cause& Because::current() { return thread_cause; }

void require_cut_allowed(const Cause& cause) {
  require(cause.is_excused || cuts() != Cuts::Refused,
          "full_graph=True asks for one graph, but it would be cut here: ", cause.operation,
          cause.operation.empty() ? "" : " ", cause.what);
}

bool Cutter::cuts_after(uint64_t call_hash, int64_t calls) {
  history_ = (history_ << 2) + call_hash;  // forgets a call after 32 more
  calls_ += calls;
  const int64_t stretch = std::max(calls_ / kStretchCalls, bytes_ / kStretchBytes);
  if (std::exchange(stretch_, stretch) != stretch) threshold_ = std::exchange(lowest_, history_);
  lowest_ = std::min(lowest_, history_);
  return stretch >= kMostStretches || (stretch >= 2 && history_ <= threshold_);
}

}  // namespace quickmatch::bridge
