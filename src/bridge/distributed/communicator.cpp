#include "bridge/distributed/communicator.h"

#include <ATen/OpMathType.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/maximum.h>
#include <ATen/ops/minimum.h>
#include <llvm/Support/xxhash.h>
#include <unistd.h>

#include <cstring>
#include <future>
#include <numeric>
#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "backend/backend.h"
#include "backend/metrics.h"
#include "bridge/device/process.h"
#include "bridge/dispatch/plain_dispatch.h"
#include "support/allocator.h"

namespace quickmatch::bridge {
namespace {

constexpr Seconds kPollInterval(0.05);

// What each rank tells all others before any data moves.
struct Greeting {
  enum class Stance : uint8_t { Ready, Leaving, BadIndex, OutOfMemory, OtherFailure };

  uint64_t call = 0;     // a hash of what must be the same on all ranks
  uint64_t balance = 0;  // these add up to zero if each rank sends what the other expects
  Stance stance = Stance::Ready;
  std::array<char, 239> text{};  // the description, or what went wrong

  void say(std::string_view words) {
    size_t length = std::min(words.size(), text.size() - 1);
    while (length < words.size() && length > 0 && (words[length] & 0xC0) == 0x80) --length;
    words.copy(text.data(), length);
  }
  std::string_view words() const { return {text.data(), strnlen(text.data(), text.size())}; }
};
using Stance = Greeting::Stance;

uint64_t hash(std::string_view text) { return llvm::xxh3_64bits(llvm::StringRef(text)); }

Greeting ready_for(const Plan& plan, int index) {
  Greeting greeting{hash(plan.description)};
  greeting.say(plan.description);
  if (plan.kind != Plan::Kind::Exchange) greeting.call += plan.count;
  const auto message = [](int64_t from, int64_t to, int64_t count) {
    const std::array words{from, to, count};
    return hash({reinterpret_cast<const char*>(words.data()), sizeof(words)});
  };
  for (int other = 0; other < std::ssize(plan.sends); ++other) {
    greeting.balance += message(index, other, plan.sends[other]);
    greeting.balance -= message(other, index, plan.receives[other]);
  }
  return greeting;
}

Greeting unable(const std::exception_ptr& cause) {
  Greeting greeting{.stance = Stance::OtherFailure};
  try {
    std::rethrow_exception(cause);
  } catch (const c10::Error& error) {
    if (dynamic_cast<const c10::IndexError*>(&error)) greeting.stance = Stance::BadIndex;
    if (dynamic_cast<const c10::OutOfMemoryError*>(&error)) greeting.stance = Stance::OutOfMemory;
    greeting.say(error.what_without_backtrace());
  } catch (const std::exception& error) {
    greeting.say(first_line(error));
  }
  return greeting;
}

template <typename Exception, typename... Parts>
std::exception_ptr make_error(const Parts&... message) {
  return std::make_exception_ptr(Exception(join_text(message...), nullptr));
}

[[noreturn]] void fail_job(const std::string& cause) {
  throw c10::DistBackendError("the job has failed: " + cause, nullptr);
}

// Gloo may use this memory after we have stopped waiting, so its tensors share in it.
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
class Flight {
 public:
  explicit Flight(c10::intrusive_ptr<c10d::Work> work) : work_(std::move(work)) {
    const auto promise = std::make_shared<std::promise<void>>();
    landed_ = promise->get_future();
    work_->getFuture()->addCallback([promise](c10::ivalue::Future&) { promise->set_value(); });
  }

  bool ends_within(Seconds time) const {
    return landed_.wait_for(time) == std::future_status::ready;
  }
  void raise_error() const { work_->wait(); }

 private:
  c10::intrusive_ptr<c10d::Work> work_;
  std::future<void> landed_;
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

// In the order of the ranks, so that the result does not depend on who was quick.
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

// By Gloo's algorithms, and on average over the ranks for the ring and the tree.
int64_t bytes_sent(const Plan& plan, int index, int size) {
  const auto element = static_cast<int64_t>(c10::elementSize(plan.type));
  if (plan.kind == Plan::Kind::Exchange) return (total(plan.sends) - plan.sends[index]) * element;
  const int64_t passes = plan.kind == Plan::Kind::AllReduce ? 2 : 1;
  return passes * plan.count * element * (size - 1) / size;
}

}  // namespace

// A collective that has started. It has all the memory that it will need, and its own operand.
struct Transfer {
  Transfer(const Greeting& own, int size)
      : said(size * int64_t{sizeof(Greeting)}), heard(said.bytes) {
    std::uninitialized_fill_n(reinterpret_cast<Greeting*>(said.data()), size, own);
  }

  void load(const Plan& plan, const char* operand, bool is_root) {
    const auto element = static_cast<int64_t>(c10::elementSize(plan.type));
    result =
        Block(plan.result_count() * static_cast<int64_t>(c10::elementSize(plan.result_type())));
    if (plan.kind != Plan::Kind::Exchange) {
      const bool is_read = plan.kind == Plan::Kind::AllReduce || is_root;
      if (is_read) std::copy_n(operand, result.bytes, result.data());
      return;
    }
    incoming = plan.reduction == Reduction::None ? result : Block(total(plan.receives) * element);
    outgoing = Block(total(plan.sends) * element);
    char* end = outgoing.data();
    for (size_t index = 0; index < plan.sends.size(); ++index) {
      end = std::copy_n(operand + plan.starts[index] * element, plan.sends[index] * element, end);
    }
  }

  Block said;
  Block heard;
  Block outgoing;
  Block incoming;
  Block result;
  std::optional<Flight> greetings;
  std::optional<Flight> data;
};

at::ScalarType Plan::result_type() const {
  const bool widens = kind == Kind::Exchange && reduction != Reduction::None;
  return widens && at::isReducedFloatingType(type) ? at::kFloat : type;
}

int64_t Plan::result_count() const {
  if (kind != Kind::Exchange) return count;
  return reduction == Reduction::None ? total(receives) : receives.front();
}

// Waits for as long as the job is sound and the time allows, and lets signals through.
class Communicator::Waiter {
 public:
  Waiter(Watch& watch, std::string_view what, Seconds timeout, std::function<void()> poll)
      : watch_(watch), what_(what), timeout_(timeout), poll_(std::move(poll)) {}

  // `is_done` waits a moment by itself.
  template <typename IsDone>
  void until(IsDone is_done) {
    while (!is_done()) {
      if (const std::optional<std::string> cause = watch_.failure()) fail_job(*cause);
      if (const int64_t now = watch_.rounds(); std::exchange(rounds_, now) != now) silence_ = {};
      if (silence_.elapsed() > watch_.patience()) {
        fail_job(watch_.report(join_text("rank ", watch_.rank(),
                                         " has had no answer from the job's "
                                         "store for ",
                                         watch_.patience().count(),
                                         " seconds: that host is down, or the link is cut")));
      }
      if (waited_.elapsed() > timeout_) {
        fail_job(watch_.report(join_text("rank ", watch_.rank(), " timed out after waiting ",
                                         timeout_.count(), " seconds for the others in ", what_)));
      }
      if (poll_) poll_();
    }
  }

  void until_end_of(const Flight& flight, const std::vector<int>& ranks) {
    until([&] { return flight.ends_within(kPollInterval); });
    blaming(ranks, [&] { flight.raise_error(); });
  }

  template <typename Action>
  void blaming(const std::vector<int>& ranks, Action action) {
    try {
      action();
    } catch (const std::exception& error) {
      fail_job(watch_.investigate(ranks, join_text("Gloo failed on rank ", watch_.rank(), " in ",
                                                   what_, ": ", first_line(error))));
    }
  }

 private:
  Watch& watch_;
  const std::string_view what_;
  const Seconds timeout_;
  const std::function<void()> poll_;
  Stopwatch waited_;
  Stopwatch silence_;
  int64_t rounds_ = -1;
};

Communicator::Communicator(Watch& watch, std::string name, std::vector<int> ranks, Connect connect)
    : watch_(watch),
      name_(std::move(name)),
      ranks_(std::move(ranks)),
      index_(static_cast<int>(std::ranges::find(ranks_, watch.rank()) - ranks_.begin())),
      pid_(getpid()),
      connect_(std::move(connect)) {
  require(index_ < size(), "rank ", watch.rank(), " is not in the group");
}

void Communicator::run(const Plan& plan, const void* operand, Seconds timeout, Progress& progress) {
  if (!progress.transfer && !progress.result && !progress.error) {
    auto transfer = std::make_shared<Transfer>(ready_for(plan, index_), size());
    transfer->load(plan, static_cast<const char*>(operand), index_ == plan.root);
    progress.transfer = std::move(transfer);
  }
  finish(plan, timeout, progress);
  if (progress.error) std::rethrow_exception(progress.error);
}

void Communicator::abstain(const Plan& plan, const std::exception_ptr& cause, Seconds timeout,
                           Progress& progress) {
  if (progress.result || progress.error) return;
  if (!progress.transfer || !progress.transfer->greetings) {
    progress.transfer = std::make_shared<Transfer>(unable(cause), size());
  }
  finish(plan, timeout, progress);
}

void Communicator::finish(const Plan& plan, Seconds timeout, Progress& progress) {
  if (!progress.transfer) return;
  const Timed timed("CollectiveTime");
  const PlainDispatch plain;
  Transfer& transfer = *progress.transfer;
  Waiter waiter(watch_, plan.description, timeout, progress.poll);
  try {
    TORCH_CHECK(getpid() == pid_, "a forked child cannot take part in its parent's collectives");
    if (const std::optional<std::string> cause = watch_.failure()) fail_job(*cause);
    if (gloo_ == nullptr) {
      waiter.until([&] { return watch_.has_met(name_, ranks_); });
      waiter.blaming(ranks_, [&] { gloo_ = connect_().release(); });
    }
    if (!transfer.greetings) waiter.blaming(ranks_, [&] { greet(transfer); });
    waiter.until_end_of(*transfer.greetings, ranks_);
    if (const std::exception_ptr error = disagreement(transfer)) std::rethrow_exception(error);

    if (!transfer.data) waiter.blaming(ranks_, [&] { send(plan, transfer); });
    waiter.until_end_of(*transfer.data, ranks_);
    if (plan.kind == Plan::Kind::Exchange && plan.reduction != Reduction::None) {
      reduce_rows(transfer.incoming.as(plan.type).view({size(), plan.result_count()}),
                  plan.reduction, transfer.result.as(plan.result_type()));
    }
    progress.result = transfer.result.memory;
  } catch (const c10::Error&) {
    progress.error = std::current_exception();
  }
  progress.transfer.reset();
}

void Communicator::greet(Transfer& transfer) {
  at::Tensor heard = transfer.heard.as(at::kByte);
  at::Tensor said = transfer.said.as(at::kByte);
  std::vector<int64_t> equal_shares;
  transfer.greetings.emplace(gloo_->all_to_all_single(heard, said, equal_shares, equal_shares));
}

// All ranks have heard the same, and so come to the same answer.
std::exception_ptr Communicator::disagreement(const Transfer& transfer) const {
  const std::span heard(reinterpret_cast<const Greeting*>(transfer.heard.data()), ranks_.size());
  uint64_t balance = 0;
  for (int index = 0; index < size(); ++index) {
    const Stance stance = heard[index].stance;
    balance += heard[index].balance;
    if (stance == Stance::Ready) continue;
    if (stance == Stance::Leaving) fail_job(watch_.report(exited_early(ranks_[index])));
    const std::string what = join_text("rank ", ranks_[index], " failed: ", heard[index].words());
    if (stance == Stance::BadIndex) return make_error<c10::IndexError>(what);
    if (stance == Stance::OutOfMemory) return make_error<c10::OutOfMemoryError>(what);
    return make_error<c10::Error>(what);
  }
  for (int index = 1; index < size(); ++index) {
    if (heard[index].call == heard[0].call) continue;
    return make_error<c10::DistError>("the ranks issued different collectives: rank ", ranks_[0],
                                      " called ", heard[0].words(), ", and rank ", ranks_[index],
                                      " called ", heard[index].words());
  }
  if (balance == 0) return nullptr;
  return make_error<c10::DistError>("the ranks disagree on how much each sends to the others in ",
                                    heard[0].words());
}

void Communicator::send(const Plan& plan, Transfer& transfer) {
  static std::atomic<int64_t>& sent = counter("CollectiveBytesSent");
  sent += bytes_sent(plan, index_, size());
  if (plan.kind == Plan::Kind::AllReduce) {
    std::vector tensors{transfer.result.as(plan.type)};
    transfer.data.emplace(gloo_->allreduce(tensors, {.reduceOp = gloo_op(plan.reduction)}));
  } else if (plan.kind == Plan::Kind::Broadcast) {
    std::vector tensors{transfer.result.as(at::kByte)};
    transfer.data.emplace(gloo_->broadcast(tensors, {.rootRank = plan.root}));
  } else {
    // Gloo's own reduce-scatter is a whole all-reduce, and its all-gather needs equal shares.
    at::Tensor incoming = transfer.incoming.as(at::kByte);
    at::Tensor outgoing = transfer.outgoing.as(at::kByte);
    std::vector<int64_t> receives = in_bytes(plan.receives, plan.type);
    std::vector<int64_t> sends = in_bytes(plan.sends, plan.type);
    transfer.data.emplace(gloo_->all_to_all_single(incoming, outgoing, receives, sends));
  }
}

void Communicator::leave(Watch& watch, const std::vector<Communicator*>& all) {
  const PlainDispatch plain;
  watch.leave();
  if (watch.failure()) return;
  std::vector<std::pair<Communicator*, Transfer>> farewells;
  for (Communicator* const each : all) {
    if (each->gloo_ == nullptr) continue;
    each->greet(
        farewells.emplace_back(each, Transfer({.stance = Stance::Leaving}, each->size())).second);
  }
  try {
    Waiter waiter(watch, "leaving", Seconds::max(), interruptible().poll);
    for (const auto& farewell : farewells) {
      waiter.until([&] { return farewell.second.greetings->ends_within(kPollInterval); });
    }
  } catch (const c10::DistBackendError&) {
    return;  // this rank's own work is done, and the one that failed will say so
  }
  watch.stop();
  for (const auto& farewell : farewells) {
    c10::intrusive_ptr<c10d::Backend>::reclaim(std::exchange(farewell.first->gloo_, nullptr));
  }
}

}  // namespace quickmatch::bridge
