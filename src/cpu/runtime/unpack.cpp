#include "cpu/runtime/unpack.h"

#include <cstring>

namespace quickmatch::cpu {

bool is_reversible(const Nest& copy, int64_t source_bytes) {
  if (copy.exprs.size() != 1 || copy.accesses.size() != 2) return false;
  const Window window = copy.window(copy.accesses[0]);
  return copy.points() * size_of(copy.accesses[0].dtype) == source_bytes && window.is_injective();
}

void unpack(const Nest& copy, const void* packed, void* source) {
  const Access& from = copy.output();
  const Access& to = copy.accesses[0];
  const int64_t size = size_of(to.dtype);
  const auto* bytes = static_cast<const uint8_t*>(packed);
  const int sign = is_signed(to.dtype) ? 8 : 0;
  const auto visit = [&](auto& self, int axis, int64_t in, int64_t out) -> void {
    if (axis == copy.rank()) {
      uint8_t* element = static_cast<uint8_t*>(source) + out * size;
      if (from.bits() < 8) {
        *element = ((bytes[in / 2] >> (in % 2 * 4) & 15) ^ sign) - sign;
      } else {
        std::memcpy(element, bytes + in * size, size);
      }
      return;
    }
    for (int64_t index = 0; index < copy.axes[axis].extent; ++index) {
      const int64_t lane = axis == from.panel_axis ? index % from.panel_width : 0;
      self(self, axis + 1, in + (index - lane) * from.strides[axis] + lane * from.fields,
           out + index * to.strides[axis]);
    }
  };
  visit(visit, 0, from.offset, to.offset);
}

}  // namespace quickmatch::cpu
