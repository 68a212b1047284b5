#include "lazy/segments.h"

#include <algorithm>
#include <chrono>
#include <mutex>
#include <numeric>

#include "support/lru_cache.h"

namespace quickmatch::lazy {
namespace {

constexpr size_t kMinCalls = 128;    // a shorter trace is quick to compile whole
constexpr size_t kMinSteadyRun = 6;  // fewer calls than this do not repay a segment of their own
// Nothing is fused across a cut, and nothing that existed is updated in place.
constexpr int64_t kMaxBytesAcrossCut = int64_t{512} << 10;
constexpr int64_t kMaxOverwrittenBytes = int64_t{512} << 10;
constexpr std::chrono::milliseconds kPollInterval(10);

size_t expanded_size(Calls calls) {
  size_t count = 0;
  for (const TracedCall& call : calls) {
    count += call.spec->subtrace ? call.spec->subtrace->calls.size() : 1;
  }
  return count;
}

// Which calls have had more than one signature. A collision of hashes only makes for worse cuts.
std::vector<bool> varying_calls(const Trace& trace, Calls calls) {
  struct History {
    std::vector<int64_t> specs;
    std::vector<bool> varies;
  };
  static auto* const mutex = new std::mutex;
  static auto* const histories = new LruCache<std::string, History>({.entries = 32});

  uint64_t skeleton = 0;
  std::vector<int64_t> specs;
  for (const TracedCall& call : calls) {
    specs.push_back(call.spec->id);
    skeleton = skeleton * 31 + hash_bytes(call.spec->name);
    for (const TensorRef& ref : trace.refs_of(call)) skeleton = skeleton * 31 + ref.slot;
  }
  const std::string key(bytes_of(std::array<uint64_t, 2>{skeleton, calls.size()}));
  const std::scoped_lock lock(*mutex);
  std::vector<bool> varies(calls.size());
  if (const History* last = histories->find(key)) {
    for (size_t index = 0; index < calls.size(); ++index) {
      varies[index] = last->varies[index] || last->specs[index] != specs[index];
    }
  }
  return histories->insert(key, {std::move(specs), std::move(varies)}).varies;
}

struct Lifetime {
  size_t first_write = SIZE_MAX;  // positions among the calls
  size_t last_use = 0;

  bool is_written() const { return first_write != SIZE_MAX; }
};

std::vector<Lifetime> lifetimes_of(const Trace& trace, Calls calls) {
  std::vector<Lifetime> lives(trace.slots.size());
  for (size_t position = 0; position < calls.size(); ++position) {
    trace.for_each_tensor(calls[position], [&](const Footprint& footprint, const TensorRef& ref) {
      Lifetime& life = lives[ref.slot];
      if (footprint.written) life.first_write = std::min(life.first_write, position);
      life.last_use = position;
    });
  }
  return lives;
}

}  // namespace

std::vector<size_t> choose_cuts(const Trace& trace) {
  const Calls calls = trace.calls;
  if (calls.size() < kMinCalls || !trace.progress.empty()) return {};
  std::vector<bool> varies = varying_calls(trace, calls);
  for (auto steady = varies.begin(); steady != varies.end();) {
    const auto next = std::find(steady, varies.end(), true);
    if (static_cast<size_t>(next - steady) < kMinSteadyRun) std::fill(steady, next, true);
    steady = std::find(next, varies.end(), false);
  }
  if (2 * static_cast<size_t>(std::count(varies.begin(), varies.end(), true)) > calls.size())
    return {};

  // The bytes of the temporaries that a cut before each call would materialize.
  std::vector<int64_t> across(calls.size() + 1);
  int64_t overwritten = 0;
  const std::vector<Lifetime> lives = lifetimes_of(trace, calls);
  for (size_t index = 0; index < lives.size(); ++index) {
    const Slot& slot = trace.slots[index];
    if (!lives[index].is_written()) continue;
    if (slot.buffer) overwritten += slot.bytes;
    if (slot.needed) continue;
    across[lives[index].first_write + 1] += slot.bytes;
    across[lives[index].last_use + 1] -= slot.bytes;
  }
  if (overwritten > kMaxOverwrittenBytes) return {};
  std::partial_sum(across.begin(), across.end(), across.begin());

  std::vector<size_t> cuts;
  for (size_t position = 1; position < calls.size(); ++position) {
    if (varies[position] != varies[position - 1] && across[position] <= kMaxBytesAcrossCut) {
      cuts.push_back(position);
    }
  }
  return cuts;
}

void run_in_segments(Trace& trace, std::span<const size_t> cuts, const RunOptions& options,
                     llvm::function_ref<void(Trace& segment)> run) {
  const Calls calls = trace.calls;
  const std::vector<Lifetime> lives = lifetimes_of(trace, calls);
  std::vector<Slot> slots = trace.slots;
  std::vector<int32_t> renamed(slots.size(), -1);
  std::vector<int32_t> originals;
  auto next_poll = std::chrono::steady_clock::now() + kPollInterval;
  for (size_t index = 0; index <= cuts.size(); ++index) {
    const size_t begin = index == 0 ? 0 : cuts[index - 1];
    const size_t end = index == cuts.size() ? calls.size() : cuts[index];
    Trace segment;
    originals.clear();
    for (size_t position = begin; position < end; ++position) {
      ShortVector<TensorRef, 8> refs(trace.refs_of(calls[position]));
      for (TensorRef& ref : refs) {
        if (ref.slot < 0) continue;
        if (renamed[ref.slot] < 0) {
          renamed[ref.slot] = static_cast<int32_t>(originals.size());
          originals.push_back(ref.slot);
          Slot& slot = segment.slots.emplace_back(std::move(slots[ref.slot]));
          slot.needed = trace.slots[ref.slot].needed || lives[ref.slot].last_use >= end;
        }
        ref.slot = renamed[ref.slot];
      }
      segment.append(calls[position].spec, refs, trace.scalars_of(position), calls[position].site);
    }
    try {
      run(segment);
    } catch (CallFailed& failed) {
      failed.position += expanded_size(calls.first(begin));
      throw;
    }
    for (const int32_t original : originals) {
      Slot& slot = segment.slots[std::exchange(renamed[original], -1)];
      if (slot.needed) slots[original] = std::move(slot);
    }
    // A segment may be too short to poll by itself.
    if (options.poll && std::chrono::steady_clock::now() >= next_poll) {
      options.poll();
      next_poll = std::chrono::steady_clock::now() + kPollInterval;
    }
  }
  for (size_t slot = 0; slot < slots.size(); ++slot) {
    if (lives[slot].is_written()) trace.slots[slot].buffer = std::move(slots[slot].buffer);
  }
}

}  // namespace quickmatch::lazy
