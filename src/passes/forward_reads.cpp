#include "passes/forward_reads.h"

#include <algorithm>

namespace quickmatch {
namespace {

// How many Updates one read may look through. The bound keeps the pass linear.
constexpr int kMaxUpdates = 32;

// `window` reads an array of `shape` only inside a block that starts at `start`. This reads the
// same from `block` itself, whose strides along the array's dimensions are given.
Value read_block(Value block, DimsRef strides, DimsRef start, DimsRef shape, const Window& window) {
  Window placement{Dims(shape), Dims(strides), 0};
  for (size_t dim = 0; dim < shape.size(); ++dim) placement.offset -= start[dim] * strides[dim];
  const std::optional<Window> composed = compose(placement, window);
  return composed ? view(block, *composed) : Value();
}

Value read_part(Value part, const Window& read, const Window& written, DimsRef shape) {
  if (coalesced(read) == coalesced(written)) return reshape(part, read.shape);
  const std::optional<Box> box = as_box(written, shape);
  if (!box) return {};
  const Dims part_strides = row_major_strides(written.shape);
  Dims strides(shape.size(), 0);
  for (size_t dim = 0; dim < shape.size(); ++dim) {
    const auto [low, high] = range_along(read, shape, dim);
    if (box->step[dim] != 1 || low < box->start[dim] || high >= box->start[dim] + box->count[dim]) {
      return {};
    }
    if (box->axis[dim] >= 0) strides[dim] = part_strides[box->axis[dim]];
  }
  return read_block(part, strides, box->start, shape, read);
}

// A read goes all the way or stays where it is. If it stopped midway, it would keep an old version
// of the array alive, and the Update of that version could not happen in place.
Value through_updates(Value x, const Window& read) {
  const Dims shape = x.shape();
  for (int step = 0; step < kMaxUpdates; ++step) {
    const Value part = x.operand(1);
    const Window written = x.node().window(part.node().type.shape);
    if (!misses(read, written, shape)) return read_part(part, read, written, shape);
    x = x.operand(0);
    if (x.op() != Op::Update) return view(x, read);
  }
  return {};
}

}  // namespace

bool misses(const Window& read, const Window& written, DimsRef shape) {
  if (read.highest() < written.lowest() || written.highest() < read.lowest()) return true;
  for (size_t dim = 0; dim < shape.size(); ++dim) {
    const auto [read_low, read_high] = range_along(read, shape, dim);
    const auto [written_low, written_high] = range_along(written, shape, dim);
    if (read_high < written_low || written_high < read_low) return true;
  }
  return false;
}

Value ReadForwarder::forward(Value x, const Window& window) {
  if (x.op() == Op::Concat) return into_concat(x, window);
  return x.op() == Op::Update ? through_updates(x, window) : Value();
}

Value ReadForwarder::into_concat(Value x, const Window& window) {
  const int64_t dim = x.node().ints[0];
  std::vector<int64_t>& ends = ends_[x.id()];
  if (ends.empty()) {
    int64_t end = 0;
    for (const NodeId part : x.node().operands)
      ends.push_back(end += x.graph()[part].type.shape[dim]);
  }
  const Dims shape = x.shape();
  const auto [low, high] = range_along(window, shape, dim);
  const auto end = std::ranges::upper_bound(ends, low);
  if (high >= *end) return {};
  const Value part = x.operand(static_cast<int>(end - ends.begin()));
  Dims start(shape.size(), 0);
  start[dim] = *end - part.size(dim);
  return read_block(part, row_major_strides(part.shape()), start, shape, window);
}

}  // namespace quickmatch
