#pragma once

#include <chrono>
#include <thread>

namespace quickmatch {

// One turn of a wait. It yields now and then, in case the awaited thread needs this core.
inline void spin(unsigned& turns, bool may_yield = true) {
  if (++turns % 128 == 0 && may_yield) return std::this_thread::yield();
#ifdef __x86_64__
  __builtin_ia32_pause();
#endif
}

// For a wait that is usually brief. On a busy machine a yield gives a whole time slice to another
// process, so this yields only once the awaited thread seems to have lost its core.
template <typename Condition>
void spin_until(Condition is_over) {
  using Clock = std::chrono::steady_clock;
  constexpr std::chrono::microseconds kPatience{500};
  unsigned turns = 0;
  while (turns < 64) {
    if (is_over()) return;
    spin(turns, /*may_yield=*/false);
  }
  const Clock::time_point deadline = Clock::now() + kPatience;
  for (bool is_late = false; !is_over(); spin(turns, is_late)) {
    if (turns % 64 == 0) is_late = Clock::now() > deadline;
  }
}

}  // namespace quickmatch
