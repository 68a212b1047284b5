#include "lazy/segments.h"

#include <algorithm>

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
    // When most calls have changed, as for another batch size, that was a change of program.
    const bool remembers = 2 * std::ranges::count(last->varies, true) <= std::ssize(calls);
    for (size_t index = 0; index < calls.size(); ++index) {
      varies[index] = (remembers && last->varies[index]) || last->specs[index] != specs[index];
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

Cuts choose_cuts(const Trace& trace) {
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
  std::vector<int64_t> steady_specs;
  for (size_t index = 0; index < calls.size(); ++index) {
    if (varies[index]) calls[index].spec->is_transient() = true;
    steady_specs.push_back(varies[index] ? 0 : calls[index].spec->id);
  }
  return {std::move(cuts), std::move(steady_specs)};
}

std::vector<size_t> required_cuts(Calls calls) {
  std::vector<size_t> cuts;
  size_t after_effect = 0;
  for (size_t position = 0; position < calls.size(); ++position) {
    const CallSpec& spec = *calls[position].spec;
    if (position > 0 && calls[position].follows_barrier) {
      cuts.push_back(position);
      after_effect = 0;
    }
    if (after_effect > 0 && (spec.can_fail || spec.convolves))
      cuts.push_back(std::exchange(after_effect, 0));
    if (spec.runs_once) after_effect = position + 1;
  }
  return cuts;
}

Segment cut_out(const Trace& trace, size_t begin, size_t end,
                FunctionRef<bool(int32_t slot)> is_needed, std::vector<int32_t>& renamed) {
  renamed.resize(trace.slots.size(), -1);
  Segment segment{.end = end};
  segment.trace.calls.reserve(end - begin);
  segment.trace.refs.reserve(3 * (end - begin));
  segment.trace.slots.reserve(2 * (end - begin));
  segment.originals.reserve(2 * (end - begin));
  for (size_t position = begin; position < end; ++position) {
    const TracedCall& call = trace.calls[position];
    ShortVector<TensorRef, 8> refs(trace.refs_of(call));
    for (TensorRef& ref : refs) {
      if (ref.slot < 0) continue;
      if (renamed[ref.slot] < 0) {
        const Slot& slot = trace.slots[ref.slot];
        renamed[ref.slot] = static_cast<int32_t>(segment.originals.size());
        segment.trace.slots.emplace_back(nullptr, slot.bytes, is_needed(ref.slot), slot.borrowed);
        segment.originals.push_back(ref.slot);
      }
      ref.slot = renamed[ref.slot];
    }
    segment.trace.append_copy(trace, position, refs);
  }
  for (const int32_t slot : segment.originals) renamed[slot] = -1;
  return segment;
}

void for_each_segment(const Trace& trace, size_t begin, std::span<const size_t> cuts,
                      FunctionRef<void(Segment&)> run) {
  const std::vector<Lifetime> lives = lifetimes_of(trace, trace.calls);
  std::vector<int32_t> renamed;
  for (size_t index = 0; index <= cuts.size(); ++index) {
    const size_t end = index == cuts.size() ? trace.calls.size() : cuts[index];
    if (end <= begin) continue;
    const auto is_needed = [&](int32_t slot) {
      return trace.slots[slot].needed || lives[slot].last_use >= end;
    };
    Segment segment = cut_out(trace, std::exchange(begin, end), end, is_needed, renamed);
    run(segment);
  }
}

}  // namespace quickmatch::lazy
