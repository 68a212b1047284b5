// Living in a Python process: its interpreter lock, signals, forks and exit.
#pragma once

#include <condition_variable>
#include <mutex>

#include "backend/backend.h"

namespace quickmatch::bridge {

// Guards every tape, storage and signature. It is held only briefly, and never while taking the
// interpreter's lock, dropping a tensor or running anything.
std::mutex& device_mutex();
using DeviceLock = std::unique_lock<std::mutex>;
// Signalled, under that mutex, whenever a tape or a Busy scope ends.
std::condition_variable& device_changed();

// A scope that may wait or use the back end. It runs without the interpreter's lock, and a fork or
// the process's exit waits for it, so neither finds a lock held or memory in use.
class Busy {
 public:
  Busy();
  ~Busy();
  Busy(const Busy&) = delete;
  Busy& operator=(const Busy&) = delete;

 private:
  void* interpreter_state_ = nullptr;
};

// Options for one run, whose `poll` throws Interrupted if a signal's Python handler raises.
RunOptions interruptible();

void install_process_hooks();
void before_fork();
void after_fork();

}  // namespace quickmatch::bridge
