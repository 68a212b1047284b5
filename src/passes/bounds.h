// Interval analysis: the range of values that each integer node can take.
#pragma once

#include <optional>
#include <vector>

#include "ir/builder.h"

namespace quickmatch {

struct Bounds {
  int64_t min = 0;
  int64_t max = 0;

  static Bounds of(DType dtype);  // of an integer type other than u64
  bool contains(const Bounds& other) const { return min <= other.min && other.max <= max; }
  bool operator==(const Bounds&) const = default;
};

// It follows one graph as that grows, and visits each node once.
class BoundsAnalysis {
 public:
  // Bounds that hold for every element. Nothing for floats, bools and u64.
  std::optional<Bounds> of(Value x);

 private:
  Bounds compute(const Graph& graph, const Node& node) const;

  std::vector<Bounds> bounds_;
};

}  // namespace quickmatch
