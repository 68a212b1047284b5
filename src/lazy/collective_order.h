// Keeps a process's collectives in program order, whichever threads record them.
#pragma once

#include "lazy/distributed/collective.h"
#include "lazy/storage_registry.h"

namespace quickmatch::lazy {

// Every collective writes one shared byte, the token. Like any pending write, that ties the token
// to one thread's pending calls at a time, so an earlier collective on another thread runs first.
class CollectiveOrder {
 public:
  CollectiveOrder();

  // `spec` is from `collective_spec`.
  void record(std::shared_ptr<const CallSpec> spec, Location operand, Location result,
              double timeout);
  // The same, for a spec that `is_wait`. It is ordered only by the start whose result it reads.
  static void record_wait(std::shared_ptr<const CallSpec> spec, Location started, Location result,
                          double timeout);
  // Flushes whichever thread has collectives pending, and no other.
  void run_pending();

 private:
  PeerScope peers_;
  OwnedStorage token_;
};

}  // namespace quickmatch::lazy
