// When a thread's tape is run, and why.
#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

namespace quickmatch::bridge {

enum class Cuts : uint8_t {
  AsNeeded,
  AfterEachCall,
  Refused,  // the tape has no bound, and whatever would run it is an error
};

// The calling thread's policy, or else the process's.
Cuts cuts();
void set_default_cuts(Cuts policy);
// Returns what it replaces.
std::optional<Cuts> set_thread_cuts(std::optional<Cuts> policy);

struct Cause {
  std::string_view what;
  std::string_view operation;  // that brings it about, if one does
  bool is_excused = false;     // from Cuts::Refused
};

// Says why tapes are run within its scope, unless an outer one does. The text must outlive it.
class Because {
 public:
  explicit Because(const Cause& cause);
  ~Because();
  Because(const Because&) = delete;
  Because& operator=(const Because&) = delete;

  static const Cause& current();

 private:
  bool is_outermost_;
};

// Throws if this thread's policy refuses a cut for this cause.
void require_cut_allowed(const Cause& cause);

// Decides where a tape that nobody flushes is cut. The tape is measured in stretches, and from the
// third on it is cut at the first call whose recent history hashes no higher than any did in the
// stretch before. A loop therefore finds one phase and keeps it, whatever its period.
class Cutter {
 public:
  void hold(int64_t bytes) { bytes_ += bytes; }
  // A replay counts for all of its `calls`.
  bool cuts_after(uint64_t call_hash, int64_t calls);
  void restart() { stretch_ = calls_ = bytes_ = 0; }

 private:
  uint64_t history_ = 0;
  uint64_t lowest_ = 0;     // in this stretch
  uint64_t threshold_ = 0;  // the lowest in the one before
  int64_t stretch_ = 0;
  int64_t calls_ = 0;
  int64_t bytes_ = 0;
};

}  // namespace quickmatch::bridge
