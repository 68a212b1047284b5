#pragma once

#include <thread>

namespace quickmatch {

// One turn of a wait. It yields now and then, in case the awaited thread needs this core.
inline void spin(unsigned& turns) {
  if (++turns % 128 == 0) return std::this_thread::yield();
#ifdef __x86_64__
  __builtin_ia32_pause();
#endif
}

}  // namespace quickmatch
