// Element types and static shapes. Every value is dense and row-major: the IR has no layouts.
#pragma once

#include <cstdint>
#include <iosfwd>
#include <string_view>

#include "support/short_vector.h"
#include "support/span.h"

namespace quickmatch {

using Dims = ShortVector<int64_t, 6>;
using DimsRef = Span<int64_t>;

// F16 and BF16 move, select, convert and enter contractions, but take no other arithmetic.
enum class DType : uint8_t { Bool, U8, U16, U32, U64, I8, I16, I32, I64, F16, BF16, F32, F64 };
inline constexpr int kDTypeCount = static_cast<int>(DType::F64) + 1;

constexpr bool is_float(DType dtype) { return dtype >= DType::F16; }
constexpr bool is_half(DType dtype) { return dtype == DType::F16 || dtype == DType::BF16; }
constexpr bool is_integer(DType dtype) { return dtype >= DType::U8 && dtype <= DType::I64; }
constexpr bool is_signed(DType dtype) { return dtype >= DType::I8; }

constexpr bool is_byte(DType dtype) { return dtype == DType::U8 || dtype == DType::I8; }

// The type in which a contraction sums the products of such operands, and which its result has.
constexpr DType accumulator_of(DType dtype) {
  if (is_half(dtype)) return DType::F32;
  return is_byte(dtype) || dtype == DType::I16 ? DType::I32 : dtype;
}

// How many products of two bytes an i32 can sum without overflow.
inline constexpr int64_t kMaxByteTerms = INT32_MAX / (255 * 255);

constexpr int64_t size_of(DType dtype) {
  constexpr int64_t kSizes[kDTypeCount] = {1, 1, 2, 4, 8, 1, 2, 4, 8, 2, 2, 4, 8};
  return kSizes[static_cast<int>(dtype)];
}

// Whether every value of `from` is also one of `to`.
constexpr bool is_exact_conversion(DType from, DType to) {
  if (from == DType::Bool) return true;
  if (size_of(to) <= size_of(from)) return false;
  if (is_float(to)) return true;
  return !is_float(from) && (is_signed(to) || !is_signed(from));
}

// "bool", "u8", "i64", "bf16", "f32" and so on.
std::string_view name_of(DType dtype);

inline int64_t product(DimsRef dims) {
  int64_t result = 1;
  for (const int64_t dim : dims) result *= dim;
  return result;
}

Dims row_major_strides(DimsRef shape);
Dims inverse_permutation(DimsRef order);

struct Type {
  DType dtype = DType::F32;
  Dims shape;

  int rank() const { return static_cast<int>(shape.size()); }
  int64_t elements() const { return product(shape); }
  int64_t bytes() const { return elements() * size_of(dtype); }
  bool operator==(const Type&) const = default;
};

// Dimensions in a message, which print as [2,3].
struct Listed {
  DimsRef dims;
};

std::ostream& operator<<(std::ostream& out, Listed list);
std::ostream& operator<<(std::ostream& out, DType dtype);
std::ostream& operator<<(std::ostream& out, const Type& type);  // f32[2,3]

}  // namespace quickmatch
