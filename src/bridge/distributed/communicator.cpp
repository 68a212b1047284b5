#include "bridge/distributed/communicator.h"

#include <ATen/OpMathType.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/maximum.h>
#include <ATen/ops/minimum.h>
#include <unistd.h>

#include <bit>
#include <cstring>
#include <future>
#include <numeric>
#include <span>
#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "backend/backend.h"
#include "backend/metrics.h"
#include "bridge/dispatch/plain_dispatch.h"
#include "bridge/torch_releases.h"
#include "lazy/engine_lock.h"
#include "support/allocator.h"
#include "support/hash.h"
#include "support/lru_cache.h"

namespace quickmatch::bridge {
namespace {

constexpr Seconds kPollInterval(0.05);

// What each rank tells all others before any data moves.
struct Header {
  enum class Status : uint8_t { Ready, Leaving, BadIndex, OutOfMemory, OtherFailure };

  uint64_t call = 0;     // a hash of what must be the same on all ranks
  uint64_t balance = 0;  // these add up to zero if each rank sends what the other expects
  Status status = Status::Ready;
  std::array<char, 239> text{};  // the description, or what went wrong

  void set_text(std::string_view words) {
    size_t length = std::min(words.size(), text.size() - 1);
    while (length < words.size() && length > 0 && (words[length] & 0xC0) == 0x80) --length;
    words.copy(text.data(), length);
  }
  std::string_view words() const { return {text.data(), strnlen(text.data(), text.size())}; }
};
using Status = Header::Status;

Header ready_header(const CollectiveSpec& spec, int index) {
  Header header{hash_bytes(spec.description)};
  header.set_text(spec.description);
  if (spec.kind != CollectiveSpec::Kind::Exchange) header.call += spec.count;
  const auto message = [](int64_t from, int64_t to, int64_t count) {
    const std::array words{from, to, count};
    return hash_bytes(bytes_of(words));
  };
  for (int other = 0; other < std::ssize(spec.sends); ++other) {
    header.balance += message(index, other, spec.sends[other]);
    header.balance -= message(other, index, spec.receives[other]);
  }
  return header;
}

Header failure_header(const std::exception_ptr& cause) {
  Header header{.status = Status::OtherFailure};
  try {
    std::rethrow_exception(cause);
  } catch (const c10::Error& error) {
    if (dynamic_cast<const c10::IndexError*>(&error)) header.status = Status::BadIndex;
    if (dynamic_cast<const c10::OutOfMemoryError*>(&error)) header.status = Status::OutOfMemory;
    header.set_text(error.what_without_backtrace());
  } catch (const std::exception& error) {
    header.set_text(first_line(error));
  }
  return header;
}

template <typename Exception, typename... Parts>
std::exception_ptr make_error(const Parts&... message) {
  return std::make_exception_ptr(Exception(join_text(message...), nullptr));
}

// Null if the rank is ready.
std::exception_ptr failure_in(const Header& header, int rank) {
  if (header.status == Status::Ready) return nullptr;
  const std::string what = join_text("rank ", rank, " failed: ", header.words());
  if (header.status == Status::BadIndex) return make_error<c10::IndexError>(what);
  if (header.status == Status::OutOfMemory) return make_error<c10::OutOfMemoryError>(what);
  return make_error<c10::Error>(what);
}

[[noreturn]] void fail_job(const std::string& cause) {
  throw c10::DistBackendError("the job has failed: " + cause, nullptr);
}

// Gloo may use this memory after we have stopped waiting, so its tensors share ownership of it.
struct Block {
  Block() = default;
  explicit Block(int64_t bytes) : memory(allocate(bytes)), bytes(bytes) {}

  char* data() const { return static_cast<char*>(memory.get()); }
  at::Tensor as(at::ScalarType type) const {
    const auto count = bytes / static_cast<int64_t>(c10::elementSize(type));
    return at::from_blob(data(), {count}, [kept = memory](void*) {}, at::dtype(type));
  }

  HostMemory memory;
  int64_t bytes = 0;
};

// Work that Gloo is doing on a thread of its own.
class GlooWork {
 public:
  explicit GlooWork(c10::intrusive_ptr<c10d::Work> work) : work_(std::move(work)) {
    const auto promise = std::make_shared<std::promise<void>>();
    done_ = promise->get_future();
    work_->getFuture()->addCallback([promise](c10::ivalue::Future&) { promise->set_value(); });
  }

  bool ends_within(Seconds time) const { return done_.wait_for(time) == std::future_status::ready; }
  void raise_error() const { work_->wait(); }

 private:
  c10::intrusive_ptr<c10d::Work> work_;
  std::future<void> done_;
};

int64_t total(const std::vector<int64_t>& counts) {
  return std::reduce(counts.begin(), counts.end());
}

std::vector<int64_t> in_bytes(std::vector<int64_t> counts, at::ScalarType type) {
  for (int64_t& count : counts) count *= static_cast<int64_t>(c10::elementSize(type));
  return counts;
}

c10d::ReduceOp gloo_op(Reduction reduction) {
  using Op = c10d::ReduceOp;
  constexpr Op::RedOpType kOps[] = {Op::UNUSED, Op::SUM,  Op::PRODUCT, Op::MIN,
                                    Op::MAX,    Op::BAND, Op::BOR,     Op::BXOR};
  return kOps[static_cast<int>(reduction)];
}

// Reduces in rank order, so that the result does not depend on timing.
void reduce_rows(const at::Tensor& rows, Reduction reduction, at::Tensor result) {
  result.copy_(rows[0]);
  for (int64_t index = 1; index < rows.size(0); ++index) {
    const at::Tensor row = rows[index];
    if (reduction == Reduction::Sum) result.add_(row);
    if (reduction == Reduction::Mul) result.mul_(row);
    if (reduction == Reduction::Min) at::minimum_out(result, result, row);
    if (reduction == Reduction::Max) at::maximum_out(result, result, row);
    if (reduction == Reduction::And) result.bitwise_and_(row);
    if (reduction == Reduction::Or) result.bitwise_or_(row);
    if (reduction == Reduction::Xor) result.bitwise_xor_(row);
  }
}

// The bytes that Gloo's algorithms send from this rank; for the ring and the tree, the ranks' mean.
int64_t bytes_sent(const CollectiveSpec& spec, int index, int size) {
  const auto element = static_cast<int64_t>(c10::elementSize(spec.type));
  if (spec.kind == CollectiveSpec::Kind::Exchange)
    return (total(spec.sends) - spec.sends[index]) * element;
  const int64_t passes = spec.kind == CollectiveSpec::Kind::AllReduce ? 2 : 1;
  return passes * spec.count * element * (size - 1) / size;
}

}  // namespace

// A collective that has started. It owns all the memory that it needs, including a copy of its
// operand.
struct Transfer {
  Transfer(const Header& own, int size)
      : sent_headers(size * int64_t{sizeof(Header)}), headers(sent_headers.bytes) {
    std::uninitialized_fill_n(reinterpret_cast<Header*>(sent_headers.data()), size, own);
  }

  const Header& own_header() const { return *reinterpret_cast<const Header*>(sent_headers.data()); }

  void load(const CollectiveSpec& spec, const char* operand, bool is_root) {
    const auto element = static_cast<int64_t>(c10::elementSize(spec.type));
    if (spec.kind == CollectiveSpec::Kind::Receive) return;
    if (spec.kind == CollectiveSpec::Kind::Send) {
      result = Block(0);
      outgoing = Block(spec.count * element);
      std::copy_n(operand, outgoing.bytes, outgoing.data());
      return;
    }
    result =
        Block(spec.result_count() * static_cast<int64_t>(c10::elementSize(spec.result_type())));
    if (spec.kind != CollectiveSpec::Kind::Exchange) {
      const bool is_read = spec.kind == CollectiveSpec::Kind::AllReduce || is_root;
      if (is_read) std::copy_n(operand, result.bytes, result.data());
      return;
    }
    incoming = spec.reduction == Reduction::None ? result : Block(total(spec.receives) * element);
    outgoing = Block(total(spec.sends) * element);
    char* end = outgoing.data();
    for (size_t index = 0; index < spec.sends.size(); ++index) {
      end = std::copy_n(operand + spec.starts[index] * element, spec.sends[index] * element, end);
    }
  }

  Block sent_headers;
  Block headers;
  Block outgoing;
  Block incoming;
  Block result;
  std::optional<GlooWork> header_exchange;
  std::optional<GlooWork> data;
};

at::ScalarType CollectiveSpec::result_type() const {
  const bool widens = kind == Kind::Exchange && reduction != Reduction::None;
  return widens && at::isReducedFloatingType(type) ? at::kFloat : type;
}

int64_t CollectiveSpec::result_count() const {
  if (kind != Kind::Exchange) return kind == Kind::Send ? 0 : count;
  return reduction == Reduction::None ? total(receives) : receives.front();
}

// Waits until the job fails or the time is up, and polls for signals meanwhile.
class Communicator::Waiter {
 public:
  Waiter(HealthMonitor& monitor, std::string_view what, Seconds timeout, std::function<void()> poll)
      : monitor_(monitor), what_(what), timeout_(timeout), poll_(std::move(poll)) {}

  // `is_done` itself blocks for a short time.
  template <typename IsDone>
  void until(IsDone is_done) {
    while (!is_done()) {
      if (const std::optional<std::string> cause = monitor_.failure()) fail_job(*cause);
      if (const int64_t now = monitor_.rounds(); std::exchange(rounds_, now) != now) silence_ = {};
      if (silence_.elapsed() > monitor_.heartbeat_timeout()) {
        fail_job(monitor_.report(join_text("rank ", monitor_.rank(),
                                           " has had no answer from the job's "
                                           "store for ",
                                           monitor_.heartbeat_timeout().count(),
                                           " seconds: that host is down, or the link is cut")));
      }
      if (waited_.elapsed() > timeout_) {
        fail_job(
            monitor_.report(join_text("rank ", monitor_.rank(), " timed out after waiting ",
                                      timeout_.count(), " seconds for the others in ", what_)));
      }
      if (poll_) poll_();
    }
  }

  void until_end_of(const GlooWork& work, const std::vector<int>& ranks) {
    until([&] { return work.ends_within(kPollInterval); });
    blaming(ranks, [&] { work.raise_error(); });
  }

  template <typename Action>
  void blaming(const std::vector<int>& ranks, Action action) {
    try {
      action();
    } catch (const std::exception& error) {
      fail_job(monitor_.investigate(ranks, join_text("Gloo failed on rank ", monitor_.rank(),
                                                     " in ", what_, ": ", first_line(error))));
    }
  }

 private:
  HealthMonitor& monitor_;
  const std::string_view what_;
  const Seconds timeout_;
  const std::function<void()> poll_;
  Stopwatch waited_;
  Stopwatch silence_;
  int64_t rounds_ = -1;
};

Communicator::Communicator(HealthMonitor& monitor, std::string name, std::vector<int> ranks,
                           Connect connect)
    : monitor_(monitor),
      name_(std::move(name)),
      ranks_(std::move(ranks)),
      index_(static_cast<int>(std::ranges::find(ranks_, monitor.rank()) - ranks_.begin())),
      pid_(getpid()),
      connect_(std::move(connect)) {
  require(index_ < size(), "rank ", monitor.rank(), " is not in the group");
}

void Communicator::run(const CollectiveSpec& spec, const void* operand, Seconds timeout,
                       GlooProgress& progress) {
  if (!progress.transfer && !progress.result && !progress.error) {
    auto transfer = std::make_shared<Transfer>(ready_header(spec, index_), size());
    transfer->load(spec, static_cast<const char*>(operand), index_ == spec.root);
    progress.transfer = std::move(transfer);
  }
  finish(spec, timeout, progress);
  if (progress.error) std::rethrow_exception(progress.error);
}

void Communicator::start(const CollectiveSpec& spec, const void* operand, Seconds timeout,
                         GlooProgress& progress) {
  progress.is_start = true;
  run(spec, operand, timeout, progress);
}

void Communicator::wait(const CollectiveSpec& spec, const void* ticket, Seconds timeout,
                        GlooProgress& progress) {
  if (auto started = in_flight_.extract(*static_cast<const int64_t*>(ticket)))
    progress.transfer = std::move(started.mapped());
  finish(spec, timeout, progress);
  if (progress.error) std::rethrow_exception(progress.error);
}

HostMemory Communicator::issue_ticket(std::shared_ptr<Transfer> transfer) {
  HostMemory ticket = allocate(sizeof(int64_t));
  *static_cast<int64_t*>(ticket.get()) = ++tickets_;
  in_flight_[tickets_] = std::move(transfer);
  return ticket;
}

void Communicator::abort(const CollectiveSpec& spec, const std::exception_ptr& cause,
                         Seconds timeout, GlooProgress& progress) {
  if (progress.result || progress.error) return;
  if (!progress.transfer || !progress.transfer->header_exchange) {
    progress.transfer = std::make_shared<Transfer>(failure_header(cause), size());
  }
  finish(spec, timeout, progress);
}

void Communicator::finish(const CollectiveSpec& spec, Seconds timeout, GlooProgress& progress) {
  if (!progress.transfer) return;
  const Timed timed("CollectiveTime", Activity::Copies);
  const PlainDispatch plain;
  Transfer& transfer = *progress.transfer;
  Waiter waiter(monitor_, spec.description, timeout, progress.poll);
  try {
    TORCH_CHECK(getpid() == pid_, "a forked child cannot take part in its parent's collectives");
    if (const std::optional<std::string> cause = monitor_.failure()) fail_job(*cause);
    if (gloo_ == nullptr) {
      waiter.until([&] { return monitor_.has_met(name_, ranks_); });
      waiter.blaming(ranks_, [&] { gloo_ = connect_().release(); });
    }
    if (spec.kind == CollectiveSpec::Kind::Send) {
      send_message(spec, transfer, waiter);
    } else if (spec.kind == CollectiveSpec::Kind::Receive) {
      receive_message(spec, transfer, waiter);
    } else {
      begin_turn(spec, transfer, waiter);
      if (!progress.is_start) end_turn(spec, transfer, waiter);
    }
    progress.result = progress.is_start ? issue_ticket(progress.transfer) : transfer.result.memory;
  } catch (const c10::Error&) {
    progress.error = std::current_exception();
  }
  progress.transfer.reset();
}

void Communicator::begin_turn(const CollectiveSpec& spec, Transfer& transfer, Waiter& waiter) {
  if (!transfer.header_exchange) waiter.blaming(ranks_, [&] { exchange_headers(transfer); });
  waiter.until_end_of(*transfer.header_exchange, ranks_);
  if (const std::exception_ptr error = disagreement(transfer)) std::rethrow_exception(error);

  if (!transfer.data) waiter.blaming(ranks_, [&] { send(spec, transfer); });
}

void Communicator::end_turn(const CollectiveSpec& spec, Transfer& transfer, Waiter& waiter) {
  waiter.until_end_of(*transfer.data, ranks_);
  if (spec.kind == CollectiveSpec::Kind::Exchange && spec.reduction != Reduction::None) {
    reduce_rows(transfer.incoming.as(spec.type).view({size(), spec.result_count()}), spec.reduction,
                transfer.result.as(spec.result_type()));
  }
}

void Communicator::open_mailbox() {
  invariant(gloo_ != nullptr, "the communicator is not connected");
  if (!mailbox_) mailbox_.emplace(*gloo_);
}

void Communicator::send_message(const CollectiveSpec& spec, Transfer& transfer, Waiter& waiter) {
  static std::atomic<int64_t>& sent = counter("CollectiveBytesSent");
  sent += transfer.outgoing.bytes;
  const Message message{
      {.channel = hash_bytes(spec.channel),
       .bytes = transfer.outgoing.bytes,
       .header = std::bit_cast<std::array<char, sizeof(Header)>>(transfer.own_header())},
      transfer.outgoing.memory};
  waiter.blaming({ranks_[spec.root]}, [&] { mailbox_.value().send(spec.root, message); });
  if (const auto error = failure_in(transfer.own_header(), monitor_.rank()))
    std::rethrow_exception(error);
}

void Communicator::receive_message(const CollectiveSpec& spec, Transfer& transfer, Waiter& waiter) {
  const int sender = ranks_[spec.root];
  std::optional<Message> message;
  waiter.until([&] {
    waiter.blaming({sender}, [&] {
      message = mailbox_.value().receive(spec.root, hash_bytes(spec.channel), kPollInterval);
    });
    return message.has_value();
  });
  if (message->envelope.is_last) fail_job(monitor_.report(exited_early(sender)));
  const auto header = std::bit_cast<Header>(message->envelope.header);
  const Header& own = transfer.own_header();
  if (const auto error = failure_in(header, sender)) std::rethrow_exception(error);
  if (const auto error = failure_in(own, monitor_.rank())) std::rethrow_exception(error);
  TORCH_CHECK_WITH(DistError, header.call == own.call, "rank ", sender, " sent a ", header.words(),
                   ", and rank ", monitor_.rank(), " expected a ", own.words());
  transfer.result.memory = message->data;
}

void Communicator::exchange_headers(Transfer& transfer) {
  at::Tensor headers = transfer.headers.as(at::kByte);
  at::Tensor sent_headers = transfer.sent_headers.as(at::kByte);
  std::vector<int64_t> equal_shares;
  transfer.header_exchange.emplace(
      all_to_all_single(*gloo_, headers, sent_headers, equal_shares, equal_shares));
}

// All ranks have the same headers, and so reach the same answer.
std::exception_ptr Communicator::disagreement(const Transfer& transfer) const {
  const std::span headers(reinterpret_cast<const Header*>(transfer.headers.data()), ranks_.size());
  uint64_t balance = 0;
  for (int index = 0; index < size(); ++index) {
    const Status status = headers[index].status;
    balance += headers[index].balance;
    if (status == Status::Ready) continue;
    if (status == Status::Leaving) fail_job(monitor_.report(exited_early(ranks_[index])));
    return failure_in(headers[index], ranks_[index]);
  }
  for (int index = 1; index < size(); ++index) {
    if (headers[index].call == headers[0].call) continue;
    return make_error<c10::DistError>("the ranks issued different collectives: rank ", ranks_[0],
                                      " called ", headers[0].words(), ", and rank ", ranks_[index],
                                      " called ", headers[index].words());
  }
  if (balance == 0) return nullptr;
  return make_error<c10::DistError>("the ranks disagree on how much each sends to the others in ",
                                    headers[0].words());
}

void Communicator::send(const CollectiveSpec& spec, Transfer& transfer) {
  static std::atomic<int64_t>& sent = counter("CollectiveBytesSent");
  sent += bytes_sent(spec, index_, size());
  if (spec.kind == CollectiveSpec::Kind::AllReduce) {
    std::vector tensors{transfer.result.as(spec.type)};
    transfer.data.emplace(gloo_->allreduce(tensors, {.reduceOp = gloo_op(spec.reduction)}));
  } else if (spec.kind == CollectiveSpec::Kind::Broadcast) {
    std::vector tensors{transfer.result.as(at::kByte)};
    transfer.data.emplace(gloo_->broadcast(tensors, {.rootRank = spec.root}));
  } else {
    // Gloo's own reduce-scatter is a whole all-reduce, and its all-gather needs equal shares.
    at::Tensor incoming = transfer.incoming.as(at::kByte);
    at::Tensor outgoing = transfer.outgoing.as(at::kByte);
    std::vector<int64_t> receives = in_bytes(spec.receives, spec.type);
    std::vector<int64_t> sends = in_bytes(spec.sends, spec.type);
    transfer.data.emplace(all_to_all_single(*gloo_, incoming, outgoing, receives, sends));
  }
}

void Communicator::leave(HealthMonitor& monitor, const std::vector<Communicator*>& all) {
  const PlainDispatch plain;
  monitor.leave();
  if (monitor.failure()) return;
  std::vector<std::pair<Communicator*, Transfer>> last_headers;
  for (Communicator* const each : all) {
    if (each->gloo_ == nullptr) continue;
    each->exchange_headers(
        last_headers.emplace_back(each, Transfer({.status = Status::Leaving}, each->size()))
            .second);
    if (each->mailbox_) each->mailbox_->close();
  }
  try {
    std::exception_ptr interruption;
    Waiter waiter(monitor, "leaving", Seconds::max(), lazy::interruptible(interruption).poll);
    for (const auto& each : last_headers) {
      std::optional<Mailbox>& mailbox = each.first->mailbox_;
      waiter.until([&] {
        return each.second.header_exchange->ends_within(kPollInterval) &&
               (!mailbox || mailbox->is_empty(kPollInterval));
      });
    }
  } catch (const c10::DistBackendError&) {
    return;  // this rank's work is done, and the rank that failed will report it
  }
  monitor.stop();
  for (const auto& each : last_headers) {
    c10::intrusive_ptr<c10d::Backend>::reclaim(std::exchange(each.first->gloo_, nullptr));
  }
}

}  // namespace quickmatch::bridge
