// The current mode. It starts as QUICKMATCH_MODE says, and Python may change it.
#pragma once

#include <atomic>

#include "backend/settings.h"

namespace quickmatch::lazy {

inline std::atomic<Mode>& mode() {
  static std::atomic<Mode> current = settings().mode;
  return current;
}

}  // namespace quickmatch::lazy
