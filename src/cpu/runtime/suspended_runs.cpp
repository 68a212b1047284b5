#include "cpu/runtime/suspended_runs.h"

#include <atomic>
#include <deque>
#include <mutex>

namespace quickmatch::cpu {
namespace {

std::atomic<int> count = 0;
std::mutex mutex;

std::deque<std::function<bool()>>& runs() {
  static auto* const all = new std::deque<std::function<bool()>>;
  return *all;
}

}  // namespace

void suspend_run(std::function<bool()> advance) {
  const std::scoped_lock lock(mutex);
  runs().push_back(std::move(advance));
  ++count;
}

bool has_suspended_runs() { return count > 0; }

void finish_suspended_runs(const std::function<void()>& poll) {
  while (count > 0) {
    if (poll) poll();
    std::function<bool()> ended;  // freeing its memory may take other locks
    const std::scoped_lock lock(mutex);
    if (runs().empty() || !runs().front()()) continue;
    ended = std::move(runs().front());
    runs().pop_front();
    --count;
  }
}

}  // namespace quickmatch::cpu
