#include "backend/time_ledger.h"

#include <array>
#include <atomic>
#include <mutex>
#include <optional>
#include <utility>

namespace quickmatch {
namespace {

using Clock = std::chrono::steady_clock;

constexpr size_t kActivities = static_cast<size_t>(Activity::Observing) + 1;

struct Ledger {
  std::atomic<int> readers = 0;
  std::atomic<int32_t (*)()> find_site = nullptr;
  std::mutex mutex;
  TimeTotals totals;
};

// Never destroyed: daemon threads may outlive the static destructors.
Ledger& ledger() {
  static auto* const instance = new Ledger;
  return *instance;
}

// What a thread has spent since its last outermost Charge ended.
struct Account {
  std::array<Clock::duration, kActivities> spent{};
  Activity current = Activity::Python;
  Clock::time_point since;
  std::optional<int32_t> site;
  int depth = 0;
  int readers = 0;  // that this thread has opened

  Activity switch_to(Activity next) {
    const Clock::time_point now = Clock::now();
    const Clock::duration elapsed = now - std::exchange(since, now);
    if (current != Activity::Python || readers > 0) spent[static_cast<size_t>(current)] += elapsed;
    return std::exchange(current, next);
  }

  // Its own cost is carried over to the next time.
  void settle() {
    const Activity outer = switch_to(Activity::Observing);
    ++depth;
    const int32_t line = site ? *site : ledger().find_site.load()();
    --depth;
    site.reset();
    {
      const std::scoped_lock lock(ledger().mutex);
      for (size_t index = 0; index < kActivities; ++index) {
        const std::chrono::duration<double> time = std::exchange(spent[index], {});
        if (time.count() != 0)
          ledger().totals[{line, static_cast<Activity>(index)}] += time.count();
      }
    }
    switch_to(outer);
  }
};

thread_local Account account;

}  // namespace

TimeTotals open_ledger(int32_t (*find_site)()) {
  ledger().find_site = find_site;
  if (ledger().readers++ == 0) {
    const std::scoped_lock lock(ledger().mutex);
    ledger().totals.clear();
  }
  TimeTotals totals = read_ledger();
  if (account.readers++ == 0 && account.depth == 0) account = {.since = Clock::now(), .readers = 1};
  return totals;
}

TimeTotals close_ledger() {
  TimeTotals totals = read_ledger();
  account.readers = std::max(account.readers - 1, 0);
  --ledger().readers;
  return totals;
}

TimeTotals read_ledger() {
  if (account.readers > 0) account.settle();
  const std::scoped_lock lock(ledger().mutex);
  return ledger().totals;
}

Charge::Charge(Activity activity)
    : is_counted_(ledger().readers.load(std::memory_order_relaxed) > 0) {
  if (!is_counted_) return;
  ++account.depth;
  outer_ = account.switch_to(activity);
}

Charge::~Charge() {
  if (!is_counted_) return;
  account.switch_to(outer_);
  if (--account.depth == 0) account.settle();
}

void Charge::note_site(int32_t site) {
  if (account.depth > 0 && !account.site) account.site = site;
}

void Charge::waive(Clock::duration time) {
  if (account.depth > 0) account.spent[static_cast<size_t>(account.current)] -= time;
}

}  // namespace quickmatch
