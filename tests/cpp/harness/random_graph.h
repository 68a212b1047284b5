// Seeded random programs over every primitive, each with inputs on which its results are specified.
#pragma once

#include <memory>
#include <random>

#include "harness/interpreter.h"

namespace quickmatch::testing {

// Unlike the standard distributions, this gives the same numbers with any library.
class Random {
 public:
  explicit Random(uint64_t seed) : engine_(seed) {}

  int64_t bits() { return static_cast<int64_t>(engine_()); }
  int64_t between(int64_t low, int64_t high) {
    return low + static_cast<int64_t>(engine_() % static_cast<uint64_t>(high - low + 1));
  }
  bool one_in(int64_t count) { return between(1, count) == 1; }
  template <typename T>
  T among(std::initializer_list<T> choices) {
    return choices.begin()[between(0, std::ssize(choices) - 1)];
  }
  Dims permutation(int64_t count);
  // Another shape with as many elements.
  Dims regrouped(DimsRef shape);
  // Some dimensions of an array cut short, strided, reversed or reordered.
  Window part_of(DimsRef shape);

 private:
  std::mt19937_64 engine_;
};

struct RandomCase {
  Graph graph;
  Inputs inputs;
  // Each host call with effects adds its own number here when it runs.
  std::shared_ptr<std::vector<int64_t>> effects = std::make_shared<std::vector<int64_t>>();
};

RandomCase random_case(uint64_t seed);

}  // namespace quickmatch::testing
