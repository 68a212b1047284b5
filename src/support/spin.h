#pragma once

#include <chrono>
#include <thread>

namespace quickmatch {

inline void pause_core() {
#ifdef __x86_64__
  __builtin_ia32_pause();
#endif
}

// One turn of a wait. It yields now and then, in case the awaited thread needs this core.
inline void spin(unsigned& turns) { ++turns % 128 == 0 ? std::this_thread::yield() : pause_core(); }

// For a wait that is usually brief. On a busy machine a yield gives a whole time slice to another
// process, so this yields only once the awaited thread seems to have lost its core.
template <typename Condition>
void spin_until(Condition is_over) {
  using Clock = std::chrono::steady_clock;
  constexpr std::chrono::microseconds kPatience{500};
  const auto pause_a_while = [&] {
    for (int turn = 0; turn < 64; ++turn, pause_core()) {
      if (is_over()) return true;
    }
    return false;
  };
  if (pause_a_while()) return;
  const Clock::time_point deadline = Clock::now() + kPatience;
  while (!pause_a_while()) {
    if (Clock::now() > deadline) std::this_thread::yield();
  }
}

}  // namespace quickmatch
