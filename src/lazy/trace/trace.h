// A trace: a list of operator calls that read and write numbered storages.
#pragma once

#include <atomic>
#include <exception>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "backend/backend.h"
#include "ir/graph.h"

namespace quickmatch::lazy {

// How a call touches one tensor, wherever that tensor starts in its storage.
struct Footprint {
  DType dtype = DType::U8;
  Window window;
  int64_t bytes = 0;    // from its first element to the end of its last; zero if it is empty
  bool dense = false;   // it covers each of those bytes exactly once
  bool opaque = false;  // `dtype` stands in for a type that the IR lacks
  bool read = false;
  bool written = false;

  // A whole row-major array, neither read nor written.
  static Footprint contiguous(const Type& type) {
    return {type.dtype, Window::identity(type.shape), type.bytes(), true};
  }
};

// The values that a call accepts in one of its tensors, which holds indices.
struct IndexRange {
  int tensor = 0;
  int64_t first = 0;
  int64_t end = 0;
  std::optional<int64_t> ignored;

  bool accepts(int64_t index) const { return (index >= first && index < end) || index == ignored; }
};

class Collective;
struct CollectiveProgress;
struct Trace;

// What all calls with one signature share: their tensors' layouts, and how to compute them.
struct CallSpec {
  int64_t id = 0;     // unique in the process
  uint64_t hash = 0;  // of the signature; free of addresses
  std::string_view name;
  std::vector<Footprint> tensors;  // the arguments, then the new results
  int arguments = 0;
  bool is_only_lowered = false;   // no PyTorch kernel gives what `body` gives
  bool prefers_fallback = false;  // which is faster than `body`
  bool takes_key = false;         // its last scalar is a random key
  bool is_cheap = false;   // its fallback has no effects, and takes time linear in its tensors
  bool runs_once = false;  // its fallback may have effects, as a custom operator's may
  bool can_fail = false;   // for some values of its arguments
  bool convolves = false;  // so a backend may have to run its graph twice
  bool is_reproducible = false;  // these two are as in Numerics, and only a matmul has the second
  std::optional<bool> allows_tf32;
  std::string reason;  // why it is not lowered
  std::vector<IndexRange> index_ranges;

  // The lowering. Parameter i is tensor i, and the outputs are the written tensors in order.
  std::optional<Graph> body;
  // The host function that computes the same, usually PyTorch's CPU kernel. Its operands are the
  // bytes of the non-empty arguments, and its results the bytes of the non-empty written tensors.
  HostCall::Function fallback;
  // A captured function has neither of those, and stands for this trace. Slot i there is the bytes
  // of tensor i, the other slots are temporaries, and the scalars are the call's.
  std::shared_ptr<const Trace> subtrace;
  // A loop's fallback repeats this trace, whose slots and scalars are as a subtrace's. See loop.h.
  std::shared_ptr<const Trace> loop_body;
  bool has_barrier = false;                      // among the calls of the subtrace
  std::shared_ptr<const Collective> collective;  // set if other ranks make this call too
  bool is_wait = false;  // for the data of a collective that an earlier call has started

  // Set once it has served a call whose shapes keep changing. Caches then keep it only briefly.
  mutable bool transient = false;
  std::atomic_ref<bool> is_transient() const { return std::atomic_ref(transient); }
};

int64_t new_spec_id();

// A storage, as one trace sees it.
struct Slot {
  BufferRef buffer;  // null if nothing was ever written, which reads as zeros
  int64_t bytes = 0;
  bool needed = false;    // its value may be read after the run
  bool borrowed = false;  // the memory belongs to a CPU tensor, so it is never donated
};

// Where one tensor of a call starts.
struct TensorRef {
  int32_t slot = -1;   // none for an empty tensor
  int64_t offset = 0;  // in bytes
};

struct TracedCall {
  std::shared_ptr<const CallSpec> spec;
  int32_t first_ref = 0;  // in Trace::refs, which has one for each of the spec's tensors
  int32_t first_scalar = 0;
  int32_t site = -1;             // the user's source line, if it can fail or there is an observer
  bool follows_barrier = false;  // so it is compiled apart from the calls before it
  uint16_t range = 0;            // the user's range in a profile, as profiler_ranges.h numbers them
};
using Calls = std::span<const TracedCall>;

struct Trace {
  std::vector<Slot> slots;
  std::vector<TracedCall> calls;
  std::vector<TensorRef> refs;
  std::vector<int64_t> scalars;
  std::vector<std::shared_ptr<CollectiveProgress>>
      progress;  // one for each collective, until it has taken effect

  void append(std::shared_ptr<const CallSpec> spec, Span<TensorRef> own_refs,
              std::span<const int64_t> own_scalars = {}, int32_t site = -1) {
    calls.push_back({std::move(spec), static_cast<int32_t>(refs.size()),
                     static_cast<int32_t>(scalars.size()), site});
    refs.insert(refs.end(), own_refs.begin(), own_refs.end());
    scalars.insert(scalars.end(), own_scalars.begin(), own_scalars.end());
  }

  // Appends the call at `position` of another trace, on these slots.
  void append_copy(const Trace& source, size_t position, Span<TensorRef> own_refs) {
    const TracedCall& call = source.calls[position];
    append(call.spec, own_refs, source.scalars_of(position), call.site);
    calls.back().follows_barrier = call.follows_barrier;
    calls.back().range = call.range;
  }

  Span<TensorRef> refs_of(const TracedCall& call) const {
    return Span(refs).slice(call.first_ref, call.spec->tensors.size());
  }

  std::span<const int64_t> scalars_of(size_t position) const {
    const size_t end =
        position + 1 < calls.size() ? calls[position + 1].first_scalar : scalars.size();
    return std::span(scalars).first(end).subspan(calls[position].first_scalar);
  }

  // Calls visit(footprint, ref) for each non-empty tensor of `call`.
  template <typename Visit>
  void for_each_tensor(const TracedCall& call, Visit visit) const {
    const TensorRef* ref = refs.data() + call.first_ref;
    for (const Footprint& footprint : call.spec->tensors) {
      if (ref->slot >= 0) visit(footprint, *ref);
      ++ref;
    }
  }
};

// Whether calls run as their lowerings or, for reference, as their fallbacks. Diagnosis also takes
// the fallbacks of random operators, which draw other numbers but raise eager's exceptions.
// Fastest is Lowered, but for the calls that prefer their fallbacks.
enum class Route : uint8_t { Lowered, Fastest, Fallback, Diagnosis };

inline bool uses_body(const CallSpec& spec, Route route) {
  if (route == Route::Diagnosis && spec.takes_key) return false;
  if (route == Route::Fastest) return spec.body && !spec.prefers_fallback;
  return spec.body && (route == Route::Lowered || spec.is_only_lowered);
}

// The call at `position` among those being run threw `cause`, or failed a check if `cause` is null.
struct CallFailed : std::exception {
  CallFailed(size_t position, std::exception_ptr cause)
      : position(position), cause(std::move(cause)) {}  // NOLINT(bugprone-throw-keyword-missing)
  size_t position;
  std::exception_ptr cause;
};

}  // namespace quickmatch::lazy
