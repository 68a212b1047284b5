// Appends to an argument in place, so that a key-value cache grows by one token without a copy.
//
//   out = concat(old, new)    =>    whole = update(room, new)
//                                   out = view(whole)
//
// `room` is an extra argument: a GrowingArray that holds `old` already. The old buffer stays valid,
// since the update writes only past its end. So nothing is donated, and a run stays a transaction.
#pragma once

#include "cpu/runtime/buffer.h"

namespace quickmatch::cpu {

// An output that is a parameter with a little added along one axis. Sizes are in bytes.
struct Append {
  size_t output = 0;
  int64_t argument = 0;
  int64_t blocks = 1;  // the points of the axes before that one
  int64_t offset = 0;  // of the first block's old part, in the parameter
  int64_t stride = 0;  // from block to block there
  int64_t kept = 0;    // of each block
  int64_t added = 0;
};

std::vector<Append> find_appends(const Graph& graph);

// The pitch with which to append to this argument. It is zero, for a plain concatenation, unless
// the argument came from this kind of append too, and nothing else has needed it since.
int64_t choose_pitch(const Append& append, std::span<const Argument> arguments);

// Rewrites the appends that have a pitch. Their arrays are the arguments from `first_argument` on.
Graph with_room(const Graph& graph, std::span<const Append> appends,
                std::span<const int64_t> pitches, int64_t first_argument);

// The array that will be the result, with only the old part in place. That is copied if need be.
GrowingArray make_room(const Append& append, int64_t pitch, std::span<const Argument> arguments);

}  // namespace quickmatch::cpu
