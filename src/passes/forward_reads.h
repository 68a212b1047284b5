// Store-to-load forwarding: finds where the elements that a View reads came from, so that it can
// read them there.
#pragma once

#include <unordered_map>
#include <vector>

#include "ir/builder.h"

namespace quickmatch {

// True only if two windows, which are not empty, share no element of an array.
bool misses(const Window& read, const Window& written, DimsRef shape);

class ReadForwarder {
 public:
  // What `window`, which is not empty, reads from x, as a view of something that x was made from:
  // one part of a Concat, or the part or the base of an Update. Otherwise nothing.
  Value forward(Value x, const Window& window);

 private:
  Value into_concat(Value x, const Window& window);

  // Where each part of a Concat ends, so that n reads of n parts do not take n * n steps.
  std::unordered_map<NodeId, std::vector<int64_t>> ends_;
};

}  // namespace quickmatch
