// Runs a lowering as the bridge would, with no PyTorch, and evaluates its graph in the interpreter.
#pragma once

#include <gtest/gtest.h>

#include <initializer_list>
#include <string>

#include "harness/interpreter.h"
#include "lowerings/lowering.h"

namespace quickmatch::testing {

using Numbers = std::vector<double>;

inline Array tensor(DType dtype, Dims shape, const Numbers& numbers) {
  return Array::of({dtype, std::move(shape)}, numbers);
}
inline Array f32(Dims shape, const Numbers& numbers) {
  return tensor(DType::F32, std::move(shape), numbers);
}
inline Array f32(const Numbers& numbers) { return f32({std::ssize(numbers)}, numbers); }
inline Array i64(const Numbers& numbers) {
  return tensor(DType::I64, {std::ssize(numbers)}, numbers);
}
// 1, 2, 3 and so on, in row-major order.
Array counting(const Dims& shape);

// A Python int in a Scalar's place. A plain `int` is a schema's `int`, and a double is a Scalar.
struct IntScalar {
  int64_t value;
};
inline constexpr std::monostate kNone;
using Tensors = std::vector<Array>;
using FakeArgument = std::variant<std::monostate, Array, Tensors, double, IntScalar, int, bool,
                                  Dims, DType, std::string>;
using FakeArguments = std::vector<FakeArgument>;

class FakeCall final : public lowering::Call {
 public:
  explicit FakeCall(const FakeArguments& given);

  std::vector<Value> lower(std::string_view name);
  // Lowers the operator of this name, and evaluates those of its results that are defined.
  std::vector<Array> run(std::string_view name);
  // Evaluates a value of the graph on `inputs`.
  Array evaluate(Value value) const;
  // What the lowering wrote to the call's tensor with this index.
  Array written(int operand) const;

  std::optional<DType> out_dtype() override { return out; }
  Value random_key() override;
  int64_t int4_block_columns() const override { return 32; }
  std::optional<int64_t> answer(const lowering::Question& question) override;

  Inputs inputs;
  std::optional<DType> out;
  int64_t key = 1;
  bool scalars_are_steady = true;
  std::vector<lowering::Question> guards;

 private:
  lowering::Tensor add_tensor(const Array& array);
  lowering::Scalar add_scalar(DType dtype, int64_t bits);
  double number(int scalar) const;

  std::vector<DType> scalar_dtypes_;
};

std::vector<Array> run_all(std::string_view name, const FakeArguments& arguments);
Array run(std::string_view name, const FakeArguments& arguments);  // the first result

// The lowering's reason, or nothing if it did not decline. Any other exception passes through.
std::optional<std::string> decline_reason(std::string_view name, const FakeArguments& arguments);

// The types must be equal, and the values within a relative and absolute 1e-5. NaN equals NaN.
::testing::AssertionResult is_close(const Array& actual, const Array& expected);

}  // namespace quickmatch::testing
