// The index algebra. A window is a strided view: an affine map from the points of a box to
// positions in a row-major array. Reshapes, transposes, slices, broadcasts, reversals, diagonals
// and sliding windows are all windows, and so is a loop nest's access to memory.
#pragma once

#include <optional>
#include <utility>

#include "ir/type.h"

namespace quickmatch {

// Point p of `shape` stands for position `offset + sum(p[d] * strides[d])`.
struct Window {
  Dims shape;
  Dims strides;
  int64_t offset = 0;

  static Window identity(DimsRef shape) { return {Dims(shape), row_major_strides(shape), 0}; }

  int rank() const { return static_cast<int>(shape.size()); }
  // The least and the greatest position reached. The window must not be empty.
  int64_t lowest() const;
  int64_t highest() const;
  // Whether it visits consecutive positions in order.
  bool is_contiguous() const;
  // True only if no two points share a position. Some exotic one-to-one windows get false.
  bool is_injective() const;
  // Replaces `axis` with an outer axis in its place and an inner one of `factor` points after it.
  void split(int axis, int64_t factor);

  bool operator==(const Window&) const = default;
};

// The same positions in the same order, with unit axes dropped and neighbouring axes merged.
Window coalesced(const Window& window);

// The single window that reads what `outer` reads from the array that `inner` produces, if there
// is one that we can prove. `outer` must lie within that array.
std::optional<Window> compose(const Window& inner, const Window& outer);

struct Split {
  int axis;
  int64_t factor;
};

// When `compose` fails because an axis of `outer` runs across several axes of `inner`, the split
// of that axis that brings it a step closer to success.
std::optional<Split> split_to_compose(const Window& inner, const Window& outer);

// The least and the greatest index along `dim` of the elements that a window, which is not empty,
// reads from an array. Where that index is not affine in the window's axes, it is the whole range.
std::pair<int64_t, int64_t> range_along(const Window& window, DimsRef array_shape, size_t dim);

// A window seen as a rectangular, possibly strided and transposed, part of an array.
struct Box {
  Dims start;  // these three have one entry for each dimension of the array
  Dims count;
  Dims step;
  Dims axis;  // the window's axis that runs along each dimension, or -1
};

std::optional<Box> as_box(const Window& window, DimsRef array_shape);

}  // namespace quickmatch
