#include "cpu/runtime/unpack.h"

#include <algorithm>

namespace quickmatch::cpu {
namespace {

struct Walk {
  int64_t extent;
  int64_t packed_stride;
  int64_t plain_stride;
};

// Calls move(packed position, plain position) for each point. The last walk is the innermost loop.
template <typename Move>
void for_each_point(Span<Walk> walks, int64_t in, int64_t out, const Move& move) {
  const auto [extent, in_step, out_step] = walks.front();
  if (walks.size() == 1) {
    for (int64_t index = 0; index < extent; ++index)
      move(in + index * in_step, out + index * out_step);
    return;
  }
  for (int64_t index = 0; index < extent; ++index)
    for_each_point(walks.drop_front(), in + index * in_step, out + index * out_step, move);
}

// A panel at a time, which stays in the cache while its lanes are dealt out.
template <typename Move>
void for_each_element(const Nest& copy, const Move& move) {
  const Access& from = copy.output();
  const Access& to = copy.accesses[0];
  ShortVector<Walk, 8> walks;
  for (int axis = 0; axis < copy.rank(); ++axis) {
    if (axis != from.panel_axis)
      walks.push_back({copy.axes[axis].extent, from.strides[axis], to.strides[axis]});
  }
  if (from.panel_axis == kNone) {
    if (walks.empty()) return move(from.offset, to.offset);
    return for_each_point(walks, from.offset, to.offset, move);
  }
  const int64_t columns = copy.axes[from.panel_axis].extent;
  const int64_t column_stride = to.strides[from.panel_axis];
  walks.push_back({0, from.fields, column_stride});
  for (int64_t first = 0; first < columns; first += from.panel_width) {
    ShortVector<Walk, 8> panel = walks;
    panel.back().extent = std::min<int64_t>(from.panel_width, columns - first);
    std::ranges::stable_sort(panel, std::greater(),
                             [](const Walk& walk) { return std::abs(walk.plain_stride); });
    for_each_point(panel, from.offset + first * from.strides[from.panel_axis],
                   to.offset + first * column_stride, move);
  }
}

template <typename Element>
void unpack_elements(const Nest& copy, const void* packed, void* source) {
  for_each_element(copy, [=](int64_t in, int64_t out) {
    static_cast<Element*>(source)[out] = static_cast<const Element*>(packed)[in];
  });
}

}  // namespace

bool is_reversible(const Nest& copy, int64_t source_bytes) {
  if (copy.exprs.size() != 1 || copy.accesses.size() != 2) return false;
  const Window window = copy.window(copy.accesses[0]);
  return copy.points() * size_of(copy.accesses[0].dtype) == source_bytes && window.is_injective();
}

void unpack(const Nest& copy, const void* packed, void* source) {
  const DType dtype = copy.accesses[0].dtype;
  if (copy.output().bits() < 8) {
    const int sign = is_signed(dtype) ? 8 : 0;
    return for_each_element(copy, [=](int64_t in, int64_t out) {
      const int nibble = static_cast<const uint8_t*>(packed)[in / 2] >> (in % 2 * 4) & 15;
      static_cast<uint8_t*>(source)[out] = (nibble ^ sign) - sign;
    });
  }
  switch (size_of(dtype)) {
    case 1:
      return unpack_elements<uint8_t>(copy, packed, source);
    case 2:
      return unpack_elements<uint16_t>(copy, packed, source);
    case 4:
      return unpack_elements<uint32_t>(copy, packed, source);
    default:
      return unpack_elements<uint64_t>(copy, packed, source);
  }
}

}  // namespace quickmatch::cpu
