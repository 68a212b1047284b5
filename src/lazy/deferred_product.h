// A large product of which only a small view is wanted, as with the last token's logits.
//
// The view keeps its whole storage alive, so the graph cannot drop the rest. Instead it computes
// the viewed part alone, and the storage waits on a tape of its own, the remainder, which runs only
// if something else of it is read. That keeps the part as it was, so each element has one value.
#pragma once

#include "lazy/trace.h"

namespace quickmatch::bridge {

struct Storage;

// Some elements of a storage.
struct Part {
  Footprint footprint;
  int64_t offset = 0;  // in bytes

  bool contains(const Footprint& other, int64_t other_offset) const;
};

// A quick test of whether a view could be worth computing alone.
constexpr bool is_small_part(int64_t element_bytes, int64_t storage_bytes) {
  return storage_bytes >= (int64_t{256} << 10) && element_bytes > 0 &&
         8 * element_bytes <= storage_bytes;
}

// A slot that a trace no longer computes whole.
struct PutOff {
  int32_t slot;
  int32_t part_slot;
  std::vector<size_t> positions;  // of the steps that make it: a product, and what finishes that
  Part part;
};

// If that is possible and pays, has `trace` give `part` of the slot, and what the rest is made of.
std::optional<PutOff> put_off(Trace& trace, int32_t slot, const Part& part);

// After the run: the trace that gives the whole. Its slot 0 is the whole, and its slot 1 the part.
Trace remainder_of(const Trace& trace, const PutOff& put_off);

// Adds a step that writes the contents of `part_slot` to their place in `slot`.
void add_patch(Trace& trace, int32_t slot, int32_t part_slot, const Part& part);

// The tape's side of this.
void note_view(Storage& storage, const Part& part);
// Runs what `storage` waits for, but no remainder. Returns whether one is left that has the part.
bool run_up_to_remainder(Storage& storage, const Part& part);

}  // namespace quickmatch::bridge
