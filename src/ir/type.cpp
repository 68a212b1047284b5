#include "ir/type.h"

#include <array>
#include <ostream>

namespace quickmatch {

std::string_view name_of(DType dtype) {
  static constexpr std::array<std::string_view, kDTypeCount> kNames = {
      "bool", "u8", "u16", "u32", "u64", "i8", "i16", "i32", "i64", "f16", "bf16", "f32", "f64"};
  return kNames[static_cast<int>(dtype)];
}

Dims inverse_permutation(DimsRef order) {
  Dims inverse(order.size());
  for (int64_t place = 0; place < std::ssize(order); ++place) inverse[order[place]] = place;
  return inverse;
}

Dims row_major_strides(DimsRef shape) {
  Dims strides(shape.size());
  int64_t stride = 1;
  for (size_t dim = shape.size(); dim-- > 0;) {
    strides[dim] = stride;
    stride *= shape[dim];
  }
  return strides;
}

std::ostream& operator<<(std::ostream& out, DType dtype) { return out << name_of(dtype); }

std::ostream& operator<<(std::ostream& out, Listed list) {
  out << '[';
  for (size_t dim = 0; dim < list.dims.size(); ++dim) out << (dim > 0 ? "," : "") << list.dims[dim];
  return out << ']';
}

std::ostream& operator<<(std::ostream& out, const Type& type) {
  return out << type.dtype << Listed{type.shape};
}

}  // namespace quickmatch
