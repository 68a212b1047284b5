// What an executable assumes about the calls that it runs: the key under which it is cached, and
// the offsets of slices, which are compiled in until they are seen to vary.
#pragma once

#include "lazy/trace/to_graph.h"

namespace quickmatch::lazy {

struct Offset {
  int64_t of;  // a slot or a tensor reference
  int64_t bytes;
  bool operator==(const Offset&) const = default;
};

struct Assumptions {
  std::vector<Usage> usage;
  std::vector<int64_t> key;
  std::vector<Offset> read_offsets;   // of read-only slots, from the lowest read of each
  std::vector<Offset> write_offsets;  // of the references into written slots that can move
  std::vector<int32_t> moving;        // those that do
  bool is_transient = false;
  bool is_hot = false;  // these calls have run often enough to repay any compilation
};

Assumptions assumptions_of(const Trace& trace, Calls calls, Route route);

// The offsets that one executable was compiled for.
class CompiledOffsets {
 public:
  CompiledOffsets(const Assumptions& then, Dims multiples);

  // Returns whether it can run with the offsets in `now`, which has the same key. Marks those that
  // have varied, now or before, so that a recompilation takes them as parameters.
  bool fit(Assumptions& now) const;
  std::span<const int32_t> moving() const { return moving_; }

 private:
  bool reads_fit(Assumptions& now) const;
  bool writes_fit(Assumptions& now) const;

  std::vector<Offset> reads_;
  std::vector<bool> has_dynamic_offsets_;  // by slot
  std::vector<Offset> writes_;
  std::vector<int32_t> moving_;
  Dims multiples_;  // as TraceGraph::offset_multiples
};

}  // namespace quickmatch::lazy
