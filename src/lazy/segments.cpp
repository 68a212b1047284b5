#include "lazy/segments.h"

#include <llvm/ADT/ScopeExit.h>

#include <algorithm>
#include <chrono>
#include <mutex>
#include <numeric>

#include "support/lru_cache.h"

namespace quickmatch::lazy {
namespace {

// These count the calls in subtraces too.
constexpr int64_t kMinCalls = 128;    // a shorter trace is quick to compile whole
constexpr int64_t kMinSteadyRun = 6;  // fewer calls than this do not repay a segment of their own
// Nothing is fused across a cut, so what crosses it must cost less than compiling those calls
// would.
constexpr int64_t kBytesAcrossAnyCut = int64_t{512} << 10;
constexpr int64_t kBytesAcrossPerCall = int64_t{4} << 10;
constexpr std::chrono::milliseconds kPollInterval(10);

int64_t expanded_size(Calls calls) {
  int64_t count = 0;
  for (const TracedCall& call : calls) {
    count += call.spec->subtrace ? std::ssize(call.spec->subtrace->calls) : 1;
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
  // Shapes that have settled, as in a full sliding window, are worth compiling whole.
  if (const History* last = histories->find(key); last != nullptr && last->specs != specs) {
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

// The bytes of the temporaries that a cut before each call would materialize.
std::vector<int64_t> bytes_across_cuts(const Trace& trace) {
  std::vector<int64_t> across(trace.calls.size() + 1);
  const std::vector<Lifetime> lives = lifetimes_of(trace, trace.calls);
  for (size_t index = 0; index < lives.size(); ++index) {
    const Slot& slot = trace.slots[index];
    if (!lives[index].is_written() || slot.needed) continue;
    across[lives[index].first_write + 1] += slot.bytes;
    across[lives[index].last_use + 1] -= slot.bytes;
  }
  std::partial_sum(across.begin(), across.end(), across.begin());
  return across;
}

}  // namespace

std::vector<size_t> choose_cuts(const Trace& trace) {
  const Calls calls = trace.calls;
  const int64_t total = expanded_size(calls);
  if (total < kMinCalls || !trace.progress.empty()) return {};
  const std::vector<bool> varies = varying_calls(trace, calls);
  const std::vector<int64_t> across = bytes_across_cuts(trace);
  std::vector<size_t> cuts;
  int64_t steady = 0;
  for (size_t begin = 0, end = 0; begin < calls.size(); begin = end + 1) {
    end = std::find(varies.begin() + begin, varies.end(), true) - varies.begin();
    const int64_t size = expanded_size(calls.subspan(begin, end - begin));
    if (size < kMinSteadyRun) continue;
    steady += size;
    const int64_t limit = std::max(kBytesAcrossAnyCut, size * kBytesAcrossPerCall);
    for (const size_t cut : {begin, end}) {
      if (cut > 0 && cut < calls.size() && across[cut] <= limit) cuts.push_back(cut);
    }
  }
  if (2 * steady < total || cuts.empty()) return {};
  for (size_t index = 0; index < calls.size(); ++index) {
    if (varies[index]) calls[index].spec->is_transient() = true;
  }
  return cuts;
}

void run_in_segments(Trace& trace, std::span<const size_t> cuts, const RunOptions& options,
                     size_t& done, llvm::function_ref<void(Trace& segment)> run) {
  const Calls calls = trace.calls;
  const std::vector<Lifetime> lives = lifetimes_of(trace, calls);
  std::vector<int32_t> renamed(trace.slots.size(), -1);
  std::vector<int32_t> originals;
  Trace segment;
  auto next_poll = std::chrono::steady_clock::now() + kPollInterval;
  for (size_t index = 0; index <= cuts.size(); ++index) {
    // A segment may be too short to poll by itself.
    if (options.poll && std::chrono::steady_clock::now() >= next_poll) {
      options.poll();
      next_poll = std::chrono::steady_clock::now() + kPollInterval;
    }
    // The segment borrows its buffers, so that they can be donated.
    const auto give_back = llvm::make_scope_exit([&] {
      for (const int32_t original : originals) {
        trace.slots[original].buffer =
            std::move(segment.slots[std::exchange(renamed[original], -1)].buffer);
      }
      originals.clear();
      segment.slots.clear();
      segment.calls.clear();
      segment.refs.clear();
      segment.scalars.clear();
    });
    const size_t end = index == cuts.size() ? calls.size() : cuts[index];
    for (size_t position = done; position < end; ++position) {
      ShortVector<TensorRef, 8> refs(trace.refs_of(calls[position]));
      for (TensorRef& ref : refs) {
        if (ref.slot < 0) continue;
        if (renamed[ref.slot] < 0) {
          Slot& slot = trace.slots[ref.slot];
          renamed[ref.slot] = static_cast<int32_t>(originals.size());
          segment.slots.emplace_back(std::move(slot.buffer), slot.bytes,
                                     slot.needed || lives[ref.slot].last_use >= end, slot.borrowed);
          originals.push_back(ref.slot);
        }
        ref.slot = renamed[ref.slot];
      }
      segment.append(calls[position].spec, refs, trace.scalars_of(position), calls[position].site);
    }
    run(segment);
    for (Slot& slot : segment.slots) {
      if (!slot.needed) slot.buffer.reset();
    }
    done = end;
  }
}

}  // namespace quickmatch::lazy
