// Takes a boxed call apart: into its signature, and the tensors and scalars that are its data.
#pragma once

#include <llvm/ADT/StringRef.h>

#include "bridge/device/tensors.h"
#include "bridge/dispatch/operators.h"

namespace quickmatch::bridge {

// An argument, or an element of one that is a list.
struct Place {
  int argument = 0;
  int element = -1;
  bool operator==(const Place&) const = default;
};

struct ScalarSite {
  Place place;
  DType kind;                                         // Bool, I64 or F64
  at::ScalarType tensor = at::ScalarType::Undefined;  // its type, if it is a 0-dim CPU tensor
  bool is_wrapped = false;
};

// It points into the stack, and for most calls allocates nothing.
class Arguments {
 public:
  struct DeviceTensor {
    const at::Tensor* tensor;
    Place place;
  };

  Arguments(const Operator& op, c10::ArrayRef<c10::IValue> values);

  llvm::StringRef key() const {
    return {reinterpret_cast<const char*>(key_.data()), key_.size_in_bytes()};
  }
  // As lowering::Call::answer gives it.
  int64_t answer(const lowering::Question& question) const;

  const Operator& op;
  c10::ArrayRef<c10::IValue> values;
  llvm::SmallVector<DeviceTensor, 6> tensors;
  llvm::SmallVector<ScalarSite, 4> scalar_sites;
  llvm::SmallVector<int64_t, 5> scalars;
  llvm::SmallVector<Place, 2> host_tensors;  // that must move to the device first
  bool has_key = true;                       // the key stands for all that is not data
  bool fits_ir = true;

 private:
  void add(const c10::IValue& value, Place place);
  void add_tensor(const at::Tensor& tensor, Place place);
  void add_host_tensor(const at::Tensor& tensor, Place place);
  void add_number(const at::Scalar& number, ScalarSite site);

  llvm::SmallVector<int64_t, 64> key_;
};

const c10::IValue& value_at(c10::ArrayRef<c10::IValue> values, Place place);
// A list is copied first, unless this is its only reference.
void set_value_at(std::span<c10::IValue> values, Place place, c10::IValue value);

}  // namespace quickmatch::bridge
