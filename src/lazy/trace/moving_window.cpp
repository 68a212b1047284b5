#include "lazy/trace/moving_window.h"

#include <algorithm>
#include <numeric>

namespace quickmatch::lazy {

Dims memory_order(const Window& window) {
  Dims order(window.rank());
  std::iota(order.begin(), order.end(), 0);
  if (window.is_contiguous()) return order;
  Dims moving;
  for (const int64_t axis : order) {
    if (window.shape[axis] != 1) moving.push_back(axis);
  }
  std::ranges::stable_sort(moving, std::greater(), [&](int64_t a) { return window.strides[a]; });
  const auto* next = moving.begin();
  for (int64_t& axis : order) {
    if (window.shape[axis] != 1) axis = *next++;
  }
  return order;
}

MovingWindow::MovingWindow(const Window& window, int64_t array_elements, Value offset)
    : order_(memory_order(window)) {
  Window ordered;
  for (const int64_t axis : order_) {
    ordered.shape.push_back(window.shape[axis]);
    ordered.strides.push_back(window.strides[axis]);
  }
  ordered_shape_ = ordered.shape;
  Window runs = coalesced(ordered);
  if (runs.rank() > 0 && runs.strides.back() == 1) {
    int64_t length = std::gcd(runs.shape.back(), array_elements);
    for (const int64_t stride : DimsRef(runs.strides).drop_back())
      length = std::gcd(length, stride);
    if (window.offset % length == 0) run_length_ = length;
    runs.shape.back() /= run_length_;
    runs.strides.back() = run_length_;
  }
  runs_ = broadcast_to(offset / run_length_, runs.shape);
  for (int axis = 0; axis < runs.rank(); ++axis) {
    runs_ = runs_ + iota(offset.graph(), runs.shape, axis) * (runs.strides[axis] / run_length_);
  }
  shape_of_runs_ = runs.shape;
  shape_of_runs_.push_back(run_length_);
}

Value MovingWindow::read(Value array) const {
  const Value runs = gather(reshape(array, {array.elements() / run_length_, run_length_}), {runs_});
  return permute(reshape(runs, ordered_shape_), inverse_permutation(order_));
}

Value MovingWindow::written(Value array, Value part) const {
  const Value all = reshape(array, {array.elements() / run_length_, run_length_});
  const Value runs = reshape(permute(part, order_), shape_of_runs_);
  return reshape(scatter(all, {runs_}, runs, Combiner::Replace), array.shape());
}

}  // namespace quickmatch::lazy
