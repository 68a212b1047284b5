// Carries out collectives among some ranks, on Gloo.
#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <memory>

#include "bridge/distributed/health_monitor.h"
#include "ir/graph.h"

namespace c10d {
class Backend;
}

namespace quickmatch::bridge {

enum class Reduction : uint8_t { None, Sum, Mul, Min, Max, And, Or, Xor };

// What one rank does in a collective. Its operand and its result are flat.
struct Plan {
  enum class Kind : uint8_t { AllReduce, Broadcast, Exchange };

  Kind kind = Kind::Exchange;
  std::string description;  // the same on all ranks
  at::ScalarType type = at::kByte;
  int64_t count = 0;  // of the operand's elements
  Reduction reduction = Reduction::None;
  int root = 0;
  // For each rank of an Exchange: the run of the operand that it is sent, and how many elements it
  // sends. The result is what arrives, end to end or else reduced.
  std::vector<int64_t> starts;
  std::vector<int64_t> sends;
  std::vector<int64_t> receives;

  at::ScalarType result_type() const;
  int64_t result_count() const;
};

struct Transfer;

// How far one collective has come.
struct Progress {
  std::function<void()> poll;
  std::shared_ptr<Transfer> transfer;  // once it has started
  HostMemory result;                   // once it has succeeded
  std::exception_ptr error;            // once it has failed
};

// Every collective opens with a round in which each rank says what it is about to do, or why it
// cannot. So the ranks move data together or fail together, and Gloo, which aborts on a message of
// the wrong size, never sees one. One thread at a time uses a Communicator; none is destroyed.
class Communicator {
 public:
  using Connect = std::function<c10::intrusive_ptr<c10d::Backend>()>;

  // `connect` is called once all of `ranks` have come to their first collective.
  Communicator(Watch& watch, std::string name, std::vector<int> ranks, Connect connect);

  int size() const { return static_cast<int>(ranks_.size()); }

  // Sets the result of `progress`, or throws. If its `poll` threw, another call takes it up again.
  void run(const Plan& plan, const void* operand, Seconds timeout, Progress& progress);
  void abstain(const Plan& plan, const std::exception_ptr& cause, Seconds timeout,
               Progress& progress);

  // Closes them once their other ranks are done too: closing a socket drops what it has yet to
  // send.
  static void leave(Watch& watch, const std::vector<Communicator*>& all);

 private:
  class Waiter;

  void finish(const Plan& plan, Seconds timeout, Progress& progress);
  void greet(Transfer& transfer);
  std::exception_ptr disagreement(const Transfer& transfer) const;
  void send(const Plan& plan, Transfer& transfer);

  Watch& watch_;
  const std::string name_;
  const std::vector<int> ranks_;
  const int index_;
  const int pid_;
  const Connect connect_;
  // Owned, but not to be destroyed once the job has failed, since that waits for its work.
  c10d::Backend* gloo_ = nullptr;
};

}  // namespace quickmatch::bridge
