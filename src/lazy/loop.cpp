#include "lazy/loop.h"

#include <algorithm>
#include <chrono>
#include <mutex>

#include "lazy/embedder.h"
#include "lazy/engine_lock.h"
#include "lazy/executable_cache.h"
#include "lazy/recovery.h"
#include "support/lru_cache.h"

namespace quickmatch::lazy {
namespace {

using Clock = std::chrono::steady_clock;

constexpr std::chrono::milliseconds kPollInterval(10);
constexpr size_t kMaxLoops = 256;

// A loop may never end. So a signal makes it fail, where any other call would stay pending.
void repeat(Trace& body) {
  std::exception_ptr interruption;
  const RunOptions options = interruptible(interruption);
  auto next_poll = Clock::now() + kPollInterval;
  const auto goes_on = [&] {
    if (Clock::now() >= next_poll) {
      options.poll();
      next_poll = Clock::now() + kPollInterval;
    }
    char is_true = 0;
    body.slots[0].buffer->download(0, 1, &is_true);
    return is_true != 0;
  };
  try {
    execute_while(body, goes_on);
  } catch (const Interrupted& interrupted) {
    std::rethrow_exception(interrupted.cause);
  } catch (const CallFailed&) {
    Progress progress;
    const Outcome outcome = run_trace(body, {}, progress);  // for eager's exception
    invariant(outcome.error != nullptr, "the body of a loop failed, and then did not");
    std::rethrow_exception(outcome.error);
  }
}

void run_loop(Trace body, std::span<const Footprint> tensors, std::span<const HostMemory> operands,
              std::span<const int64_t> scalars) {
  if (*static_cast<const char*>(operands[0].get()) == 0) return;
  std::copy_n(scalars.begin(), body.scalars.size(), body.scalars.begin());
  for (size_t slot = 0; slot < tensors.size(); ++slot) {
    body.slots[slot].buffer =
        embedder().backend().adopt(operands[slot], {DType::U8, {tensors[slot].bytes}});
  }
  repeat(body);
  for (size_t slot = 0; slot < tensors.size(); ++slot) {
    const Buffer& result = *body.slots[slot].buffer;
    if (tensors[slot].written && result.host_memory() != operands[slot])
      result.download(0, tensors[slot].bytes, operands[slot].get());
  }
}

std::string structure_of(const Trace& body, std::span<const Footprint> tensors) {
  std::vector<int64_t> words{std::ssize(tensors), std::ssize(body.calls), std::ssize(body.slots)};
  for (const TracedCall& call : body.calls) {
    words.push_back(call.spec->id);
    for (const auto [slot, offset] : body.refs_of(call)) words.insert(words.end(), {slot, offset});
  }
  for (const Slot& slot : body.slots) words.push_back(slot.bytes);
  for (const Footprint& tensor : tensors) {
    words.push_back(~static_cast<int64_t>(tensor.dtype));
    words.insert(words.end(), tensor.window.shape.begin(), tensor.window.shape.end());
  }
  return std::string(bytes_of(words));
}

}  // namespace

bool is_repeatable(const Trace& body) {
  return std::ranges::all_of(body.calls, [](const TracedCall& call) {
    return !call.spec->takes_key && (!call.spec->runs_once || call.spec->loop_body);
  });
}

std::shared_ptr<const CallSpec> loop_spec(const Trace& body, std::vector<Footprint> tensors) {
  invariant(is_repeatable(body), "the body of a loop is random, or may have effects");
  static auto* const mutex = new std::mutex;
  static auto* const known =
      new LruCache<std::string, std::shared_ptr<const CallSpec>>({.entries = kMaxLoops});
  const std::string key = structure_of(body, tensors);
  const std::scoped_lock lock(*mutex);
  if (const auto* const found = known->find(key)) return *found;

  CallSpec spec{.id = new_spec_id(), .name = "loop", .tensors = std::move(tensors)};
  spec.arguments = static_cast<int>(spec.tensors.size());
  spec.runs_once = spec.can_fail = true;
  spec.reason = "it repeats a compiled body";
  for (const TracedCall& call : body.calls) spec.hash = spec.hash * 31 + call.spec->hash;
  const auto own = std::make_shared<Trace>(body);
  for (int slot = 0; slot < spec.arguments; ++slot) own->slots[slot].needed = true;
  spec.loop_body = own;
  spec.fallback = [own, tensors = spec.tensors](auto operands, auto scalars, auto /*results*/) {
    run_loop(*own, tensors, operands, scalars);
  };
  return known->insert(key, std::make_shared<const CallSpec>(std::move(spec)));
}

}  // namespace quickmatch::lazy
