// The mode in force. It starts as the setting's, and Python may change it.
#pragma once

#include <atomic>

#include "backend/settings.h"

namespace quickmatch::bridge {

inline std::atomic<Mode>& mode() {
  static std::atomic<Mode> current = settings().mode;
  return current;
}

}  // namespace quickmatch::bridge
