// Runs modules without waiting for them, and yet loses no tensor to a fault that is reported late.
//
// A run overwrites its donated arguments, and by the time that it fails the program has moved on.
// So the queue keeps a journal of the last few runs, with the arrays that they started from:
//
//   weights --run 1--> weights' --run 2--> weights'' --run 3--> fault
//    (kept)            (donated)           (donated)
//
// On a fault it replays the journal. A run that fails again is skipped, so the weights end as they
// were before it. Only the journal's first run pays for a copy.
#pragma once

#include <unordered_set>

#include "pjrt/runtime/client.h"

namespace quickmatch::pjrt {

// Memory on the device. Unlike a Buffer it has a type, which must match the parameter that it is
// passed to.
class Array {
 public:
  explicit Array(PaddedType type) : type_(std::move(type)) {}
  const PaddedType& type() const { return type_; }

 private:
  friend class RunQueue;  // whose mutex guards the rest
  PaddedType type_;
  Handle handle_;  // null once it has been donated, or if its run failed
  std::exception_ptr error_;
  int64_t run_ = -1;  // the serial number of the run that made it, and which result it is
  size_t result_ = 0;
};
using ArrayRef = std::shared_ptr<Array>;

struct Launch {
  ModuleRef module;
  std::vector<PaddedType> results;
  std::vector<ArrayRef> arguments;
  // The arguments that the module may overwrite. Each is held by one buffer, or else is shared.
  std::vector<int64_t> donated;
  std::vector<std::pair<size_t, size_t>> updates;  // a result, and the argument that it replaces
};

// Thread-safe.
class RunQueue {
 public:
  explicit RunQueue(std::shared_ptr<Client> client) : client_(std::move(client)) {}
  ~RunQueue();
  RunQueue(const RunQueue&) = delete;
  RunQueue& operator=(const RunQueue&) = delete;

  Client& client() const { return *client_; }

  ArrayRef upload(const void* data, const PaddedType& type, const Sharding& sharding = {});
  Handle shards_of(const Array& array);
  void download(const Array& array, void* destination);
  // A module's first run is waited for, so that one too large for the device throws here.
  std::vector<ArrayRef> start(const Launch& launch);
  void wait();
  // Whether the array's run, or a later one, has been seen to end.
  bool is_ready(const Array& array) const { return array.run_ <= last_ended_run_; }
  // Throws, once, the fault of a run that has been skipped.
  void report_fault();

 private:
  // An argument of a run in the journal: an array that is kept, or else an earlier run's result.
  struct Source {
    Array* kept = nullptr;
    int64_t run = -1;  // if neither, it was overwritten for lack of room
    size_t result = 0;
  };
  struct Run {
    Launch launch;  // without its arguments
    std::vector<Source> sources;
    std::vector<std::weak_ptr<Array>> results;
    Event done;  // null once it is known to have succeeded
  };

  template <typename Work>
  auto with_room(Work work);
  std::vector<ArrayRef> enqueue(const Launch& launch);
  bool is_in_journal(const Array& array) const { return array.run_ >= first_run_; }
  int64_t room() const;
  int64_t kept_bytes() const;
  void finish_runs();
  void close_journal();
  void replay();
  std::exception_ptr rerun(const Launch& launch, Span<ArrayRef> arguments, Span<ArrayRef> results);

  std::shared_ptr<Client> client_;
  std::mutex mutex_;
  std::vector<Run> journal_;
  int64_t first_run_ = 0;
  std::atomic<int64_t> last_ended_run_ = -1;
  std::unordered_set<ArrayRef> kept_;
  std::exception_ptr fault_;
  int64_t skipped_runs_ = 0;
};

}  // namespace quickmatch::pjrt
