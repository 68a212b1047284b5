#include "bridge/device/geometry.h"

#include <ATen/EmptyTensor.h>
#include <ATen/ExpandUtils.h>

namespace quickmatch::bridge {
namespace {

constexpr at::ScalarType kScalarTypes[kDTypeCount] = {
    at::kBool, at::kByte, at::kUInt16, at::kUInt32,   at::kUInt64, at::kChar,  at::kShort,
    at::kInt,  at::kLong, at::kHalf,   at::kBFloat16, at::kFloat,  at::kDouble};

}  // namespace

std::optional<DType> to_dtype(at::ScalarType type) {
  const auto* const found = std::ranges::find(kScalarTypes, type);
  if (found == std::end(kScalarTypes)) return std::nullopt;
  return static_cast<DType>(found - kScalarTypes);
}

at::ScalarType to_scalar_type(DType dtype) { return kScalarTypes[static_cast<int>(dtype)]; }

Geometry Geometry::of(const at::Tensor& tensor) {
  if (!tensor.defined()) return {};
  return {tensor.scalar_type(), to_dims(tensor.sizes()), to_dims(tensor.strides())};
}

Geometry Geometry::dense_like(const at::Tensor& tensor) {
  Geometry geometry = of(tensor);
  if (tensor.defined() && !tensor.is_non_overlapping_and_dense()) {
    geometry.strides = to_dims(at::infer_dense_strides(tensor.sizes(), tensor.strides()));
  }
  return geometry;
}

lazy::Footprint Geometry::footprint() const {
  const auto size = static_cast<int64_t>(c10::elementSize(type));
  const std::optional<DType> known = to_dtype(type);
  lazy::Footprint result{.window = {sizes, strides}, .bytes = span_bytes(*this), .opaque = !known};
  result.dense = result.bytes == product(sizes) * size && result.window.is_injective();
  if (known) {
    result.dtype = *known;
  } else if (size < 8) {
    result.dtype = size == 1 ? DType::U8 : size == 2 ? DType::U16 : DType::U32;
  } else {
    result.dtype = DType::U64;
    for (int64_t& stride : result.window.strides) stride *= size / 8;
    result.window.shape.push_back(size / 8);
    result.window.strides.push_back(1);
  }
  return result;
}

int64_t span_bytes(const Geometry& geometry) {
  return static_cast<int64_t>(at::detail::computeStorageNbytes(at::IntArrayRef(geometry.sizes),
                                                               at::IntArrayRef(geometry.strides),
                                                               c10::elementSize(geometry.type)));
}

}  // namespace quickmatch::bridge
