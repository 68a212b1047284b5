// The index algebra against brute force.
#include <gtest/gtest.h>

#include <algorithm>
#include <set>

#include "harness/random_graph.h"
#include "support/errors.h"

namespace quickmatch::testing {
namespace {

constexpr int kRounds = 20000;

std::string describe(const Window& window) {
  return join_text(Listed{window.shape}, " by ", Listed{window.strides}, " at ", window.offset);
}

Dims small_shape(Random& random) {
  Dims shape(random.between(0, 4));
  for (int64_t& size : shape) size = random.between(1, 6);
  return shape;
}

// Any window at all: it may overlap itself, and it pays no heed to an array's dimensions.
Window wild_window(Random& random) {
  Window window{small_shape(random), {}, 0};
  for (int axis = 0; axis < window.rank(); ++axis) window.strides.push_back(random.between(-4, 12));
  window.offset = random.between(0, 5) - window.lowest();
  return window;
}

Window window_within(Random& random, DimsRef shape) {
  Window wild = wild_window(random);
  if (random.one_in(2) && wild.highest() < product(shape)) return wild;
  return random.part_of(random.one_in(2) ? random.regrouped(shape) : Dims(shape));
}

Window any_window(Random& random) {
  return random.one_in(2) ? wild_window(random) : random.part_of(small_shape(random));
}

std::vector<int64_t> read_through(const Window& inner, const Window& outer) {
  const std::vector<int64_t> table = positions_of(inner);
  std::vector<int64_t> positions = positions_of(outer);
  for (int64_t& position : positions) position = table.at(position);
  return positions;
}

TEST(Window, KnowsItsOwnPositions) {
  Random random(1);
  for (int round = 0; round < kRounds; ++round) {
    const Window window = any_window(random);
    const std::vector<int64_t> positions = positions_of(window);
    const std::set<int64_t> distinct(positions.begin(), positions.end());
    const bool is_unique = distinct.size() == positions.size();
    ASSERT_EQ(window.lowest(), *distinct.begin()) << describe(window);
    ASSERT_EQ(window.highest(), *distinct.rbegin()) << describe(window);
    ASSERT_TRUE(is_unique || !window.is_injective()) << describe(window);
    ASSERT_EQ(window.is_contiguous(),
              positions == positions_of({{std::ssize(positions)}, {1}, window.offset}))
        << describe(window);
    ASSERT_EQ(positions_of(coalesced(window)), positions) << describe(window);
  }
}

TEST(Window, ACompositionReadsWhatBothWindowsWould) {
  Random random(2);
  int composed_count = 0;
  for (int round = 0; round < kRounds; ++round) {
    const Window inner = any_window(random);
    Window outer = window_within(random, inner.shape);
    const std::vector<int64_t> expected = read_through(inner, outer);
    std::optional<Window> composed;
    while (!(composed = compose(inner, outer))) {
      const std::optional<Split> split = split_to_compose(inner, outer);
      if (!split) break;
      outer.split(split->axis, split->factor);
    }
    if (!composed) continue;
    ++composed_count;
    ASSERT_EQ(positions_of(*composed), expected) << describe(inner) << " then " << describe(outer);
  }
  EXPECT_GT(composed_count, kRounds / 2);
}

TEST(Window, SlicesAndTransposesOfAnyWindowCompose) {
  Random random(3);
  for (int round = 0; round < kRounds; ++round) {
    const Window inner = any_window(random);
    const Window outer = random.part_of(inner.shape);
    ASSERT_TRUE(outer.is_injective()) << describe(outer);
    ASSERT_TRUE(compose(inner, outer)) << describe(inner) << " then " << describe(outer);
  }
}

TEST(Window, BoxesAndRangesHoldTheElementsThatItReads) {
  Random random(4);
  int boxes = 0;
  for (int round = 0; round < kRounds; ++round) {
    const Dims shape = small_shape(random);
    const Dims strides = row_major_strides(shape);
    const Window window = window_within(random, shape);
    const std::vector<int64_t> positions = positions_of(window);
    const std::optional<Box> box = as_box(window, shape);
    boxes += box ? 1 : 0;
    for (size_t dim = 0; dim < shape.size(); ++dim) {
      const auto [low, high] = range_along(window, shape, dim);
      for_each_point(window.shape, [&, low = low, high = high](DimsRef point) {
        const int64_t index =
            positions[position_of(point, window.shape)] / strides[dim] % shape[dim];
        EXPECT_TRUE(low <= index && index <= high);
        if (!box) return;
        const int64_t along = box->axis[dim] < 0 ? 0 : point[box->axis[dim]];
        EXPECT_LT(along, box->count[dim]);
        EXPECT_EQ(index, box->start[dim] + along * box->step[dim]);
      });
    }
    ASSERT_FALSE(HasFailure()) << describe(window) << " of " << Listed{shape};
  }
  EXPECT_GT(boxes, kRounds / 4);
}

}  // namespace
}  // namespace quickmatch::testing
