// A SmallVector of plain values that is cheap to copy.
#pragma once

#include <llvm/ADT/ArrayRef.h>
#include <llvm/ADT/SmallVector.h>

#include <cstring>
#include <type_traits>

namespace quickmatch {

// Planning copies shapes and strides all the time. SmallVector does that in a call to a general
// routine, and its moves may throw, so that a growing std::vector copies whatever holds one. Here
// a copy that fits is a few instructions.
template <typename T, unsigned N>
class ShortVector : public llvm::SmallVector<T, N> {
  static_assert(std::is_trivially_copyable_v<T>);
  using Base = llvm::SmallVector<T, N>;

 public:
  using Base::Base;
  ShortVector() = default;
  ~ShortVector() = default;
  ShortVector(const ShortVector& other) : Base() { *this = other; }
  ShortVector(ShortVector&& other) noexcept : Base() { *this = std::move(other); }

  ShortVector& operator=(const ShortVector& other) {
    if (!copy_if_short(other)) Base::operator=(other);
    return *this;
  }
  ShortVector& operator=(ShortVector&& other) noexcept {
    if (!copy_if_short(other)) Base::operator=(std::move(other));
    return *this;
  }

 private:
  bool copy_if_short(const ShortVector& other) {
    if (other.size() > N || other.capacity() < N || this->capacity() < N) [[unlikely]]
      return false;
    this->resize_for_overwrite(other.size());
    if (this != &other) std::memcpy(static_cast<void*>(this->data()), other.data(), N * sizeof(T));

    return true;
  }
};

}  // namespace quickmatch

// Without this, ArrayRef(vector) would be an array of one vector.
namespace llvm {
template <typename T, unsigned N>
ArrayRef(const quickmatch::ShortVector<T, N>&) -> ArrayRef<T>;
}
