// Carries out collectives among some ranks, on Gloo.
#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <map>
#include <memory>

#include "bridge/distributed/health_monitor.h"
#include "bridge/distributed/mailbox.h"
#include "lazy/distributed/collective.h"

namespace c10d {
class Backend;
}

namespace quickmatch::bridge {

enum class Reduction : uint8_t { None, Sum, Mul, Min, Max, And, Or, Xor };

// What one rank does in a collective. Its operand and its result are flat.
struct CollectiveSpec {
  enum class Kind : uint8_t { AllReduce, Broadcast, Exchange, Send, Receive };

  Kind kind = Kind::Exchange;
  std::string description;  // the same on all ranks
  at::ScalarType type = at::kByte;
  int64_t count = 0;  // of the operand's elements
  Reduction reduction = Reduction::None;
  int root = 0;         // or the other end of a message
  std::string channel;  // of a message
  // For each rank of an Exchange: the start and length of the part of the operand that goes to it,
  // and how many elements come from it. The result is what arrives, concatenated or reduced.
  std::vector<int64_t> starts;
  std::vector<int64_t> sends;
  std::vector<int64_t> receives;

  at::ScalarType result_type() const;
  int64_t result_count() const;
};

struct Transfer;

// How far one collective has come.
struct GlooProgress : lazy::CollectiveProgress {
  std::shared_ptr<Transfer> transfer;  // once it has started
  HostMemory result;                   // once it has succeeded
  std::exception_ptr error;            // once it has failed
  bool is_start = false;               // it does not wait for the data
};

// Every collective starts with an exchange of headers, in which each rank says what it is about to
// do, or why it cannot. So the ranks move data together or fail together, and Gloo, which aborts on
// a message of the wrong size, never sees one. One thread at a time uses a Communicator, and none
// is ever destroyed.
class Communicator {
 public:
  using Connect = std::function<c10::intrusive_ptr<c10d::Backend>()>;

  // `connect` is called once all of `ranks` have come to their first collective.
  Communicator(HealthMonitor& monitor, std::string name, std::vector<int> ranks, Connect connect);

  int size() const { return static_cast<int>(ranks_.size()); }

  // Lets it carry Sends and Receives. All of its ranks must call this, after a first collective.
  void open_mailbox();

  // These implement lazy::Collective. `run` sets the result of `progress`, or throws.
  void run(const CollectiveSpec& spec, const void* operand, Seconds timeout,
           GlooProgress& progress);
  void abort(const CollectiveSpec& spec, const std::exception_ptr& cause, Seconds timeout,
             GlooProgress& progress);

  // `run` in two halves. The first ends once the ranks agree and the data is on its way, and its
  // result is a ticket of eight bytes for the second.
  void start(const CollectiveSpec& spec, const void* operand, Seconds timeout,
             GlooProgress& progress);
  void wait(const CollectiveSpec& spec, const void* ticket, Seconds timeout,
            GlooProgress& progress);

  // Closes the communicators once their other ranks are done too, because closing a socket drops
  // what it has not yet sent.
  static void leave(HealthMonitor& monitor, const std::vector<Communicator*>& all);

 private:
  class Waiter;

  void finish(const CollectiveSpec& spec, Seconds timeout, GlooProgress& progress);
  void begin_turn(const CollectiveSpec& spec, Transfer& transfer, Waiter& waiter);
  void end_turn(const CollectiveSpec& spec, Transfer& transfer, Waiter& waiter);
  HostMemory issue_ticket(std::shared_ptr<Transfer> transfer);
  void send_message(const CollectiveSpec& spec, Transfer& transfer, Waiter& waiter);
  void receive_message(const CollectiveSpec& spec, Transfer& transfer, Waiter& waiter);
  void exchange_headers(Transfer& transfer);
  std::exception_ptr disagreement(const Transfer& transfer) const;
  void send(const CollectiveSpec& spec, Transfer& transfer);

  HealthMonitor& monitor_;
  const std::string name_;
  const std::vector<int> ranks_;
  const int index_;
  const int pid_;
  const Connect connect_;
  // Owned. It is leaked if the job has failed, because its destructor waits for its work.
  c10d::Backend* gloo_ = nullptr;
  std::optional<Mailbox> mailbox_;
  std::map<int64_t, std::shared_ptr<Transfer>> in_flight_;  // by ticket
  int64_t tickets_ = 0;
};

}  // namespace quickmatch::bridge
