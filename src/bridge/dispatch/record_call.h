// The device's kernel for every operator that computes something.
#pragma once

#include <array>

#include "bridge/dispatch/operators.h"

namespace quickmatch::bridge {

// One value for each of the schema's returns. A return that is one of the arguments is left as
// None.
using Results = c10::SmallVector<c10::IValue, 4>;

// Usually returns tensors whose contents are pending.
Results record_call(const Operator& op, c10::ArrayRef<c10::IValue> values);

// For a fallback that runs outside any graph: the cause of its flush, and its count and report,
// which throws in strict mode.
inline constexpr std::string_view kNeedsValues = "needs its arguments' values at once";
void count_eager_fallback(const Operator& op, std::string_view reason);

// Boxes arguments without adding references to their tensors. Adding one to a tensor that only
// Python holds takes the GIL, which would cost as much as recording the call.
template <size_t kCount>
class Borrowed {
 public:
  template <typename... Values>
  explicit Borrowed(const Values&... values) : values_{borrow(values)...} {}
  ~Borrowed() {
    for (c10::IValue& value : values_) {
      if (value.isTensor()) value.toTensor().unsafeReleaseTensorImpl();
    }
  }
  Borrowed(const Borrowed&) = delete;
  Borrowed& operator=(const Borrowed&) = delete;

  c10::ArrayRef<c10::IValue> values() const { return values_; }

 private:
  static c10::IValue borrow(const at::Tensor& tensor) {
    using Pointer = c10::intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>;
    return at::Tensor(Pointer::reclaim(tensor.unsafeGetTensorImpl()));
  }
  static c10::IValue borrow(const auto& plain) { return plain; }

  std::array<c10::IValue, kCount> values_;
};

template <typename... Values>
Results record_unboxed(const Operator& op, const Values&... values) {
  return record_call(op, Borrowed<sizeof...(Values)>(values...).values());
}

}  // namespace quickmatch::bridge
