#include "lazy/flush_policy.h"

#include <algorithm>
#include <atomic>
#include <utility>

#include "support/errors.h"

namespace quickmatch::lazy {
namespace {

constexpr int64_t kWindowCalls = 4096;
constexpr int64_t kWindowBytes = int64_t{64} << 20;
constexpr int64_t kMaxWindows = 16;

std::atomic<FlushPolicy> default_policy = FlushPolicy::AsNeeded;
thread_local std::optional<FlushPolicy> thread_policy;
thread_local FlushCause thread_cause;

}  // namespace

FlushPolicy flush_policy() {
  return thread_policy.value_or(default_policy.load(std::memory_order_relaxed));
}

void set_default_flush_policy(FlushPolicy policy) { default_policy = policy; }

std::optional<FlushPolicy> set_thread_flush_policy(std::optional<FlushPolicy> policy) {
  return std::exchange(thread_policy, policy);
}

FlushScope::FlushScope(const FlushCause& cause) : is_outermost_(thread_cause.what.empty()) {
  if (is_outermost_) thread_cause = cause;
}

FlushScope::~FlushScope() {
  if (is_outermost_) thread_cause = {};
}

const FlushCause& FlushScope::current() { return thread_cause; }

void require_flush_allowed(const FlushCause& cause) {
  require(cause.is_exempt || flush_policy() != FlushPolicy::Refused,
          "full_graph=True asks for one graph, but there is a graph break here: ", cause.operation,
          cause.operation.empty() ? "" : " ", cause.what);
}

bool AutoFlush::is_due_after(uint64_t call_hash, int64_t calls) {
  history_ = (history_ << 2) + call_hash;  // forgets a call after 32 more
  calls_ += calls;
  const int64_t window = std::max(calls_ / kWindowCalls, bytes_ / kWindowBytes);
  if (std::exchange(window_, window) != window) threshold_ = std::exchange(lowest_, history_);
  lowest_ = std::min(lowest_, history_);
  return window >= kMaxWindows || (window >= 2 && history_ <= threshold_);
}

}  // namespace quickmatch::lazy
