#include "lowerings/fake_call.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <numeric>

namespace quickmatch::testing {

using lowering::Question;

Array counting(const Dims& shape) {
  Numbers numbers(product(shape));
  std::iota(numbers.begin(), numbers.end(), 1);
  return f32(shape, numbers);
}

FakeCall::FakeCall(const FakeArguments& given) {
  const auto to_argument = [this]<typename T>(const T& value) -> lowering::Argument {
    if constexpr (std::is_same_v<T, Array>) {
      return add_tensor(value);
    } else if constexpr (std::is_same_v<T, Tensors>) {
      std::vector<lowering::Tensor> list;
      list.reserve(value.size());
      for (const Array& each : value) list.push_back(add_tensor(each));
      return list;
    } else if constexpr (std::is_same_v<T, double>) {
      return add_scalar(DType::F64, std::bit_cast<int64_t>(value));
    } else if constexpr (std::is_same_v<T, IntScalar>) {
      return add_scalar(DType::I64, value.value);
    } else if constexpr (std::is_integral_v<T>) {
      return int64_t{value};
    } else {
      return value;
    }
  };
  for (const FakeArgument& each : given) arguments.push_back(std::visit(to_argument, each));
}

lowering::Tensor FakeCall::add_tensor(const Array& array) {
  const int operand = static_cast<int>(inputs.arguments.size());
  inputs.arguments.push_back(array);
  return {parameter(graph, operand, array.type), row_major_strides(array.type.shape), false,
          std::nullopt, operand};
}

lowering::Scalar FakeCall::add_scalar(DType dtype, int64_t bits) {
  scalar_dtypes_.push_back(dtype);
  inputs.scalars.push_back(bits);
  return {*this, static_cast<int>(inputs.scalars.size()) - 1, dtype};
}

std::vector<Value> FakeCall::lower(std::string_view name) {
  const auto found = std::ranges::find(lowering::lowerings(), name, &lowering::Lowering::name);
  invariant(found != lowering::lowerings().end(), "there is no lowering of ", name);
  return found->build(*this);
}

std::vector<Array> FakeCall::run(std::string_view name) {
  for (const Value result : lower(name)) {
    if (result) graph.outputs.push_back(result.id());
  }
  return interpret(graph, inputs);
}

Array FakeCall::evaluate(Value value) const {
  Graph copy = graph;
  copy.outputs = {value.id()};
  return interpret(std::move(copy), inputs).front();
}

Array FakeCall::written(int operand) const {
  const auto found = std::ranges::find(writes, operand, &Write::operand);
  invariant(found != writes.end(), "nothing was written to tensor ", operand);
  return evaluate(found->value);
}

Value FakeCall::random_key() { return add_scalar(DType::I64, key).as(DType::I64); }

double FakeCall::number(int scalar) const {
  const int64_t bits = inputs.scalars[scalar];
  return scalar_dtypes_[scalar] == DType::F64 ? std::bit_cast<double>(bits)
                                              : static_cast<double>(bits);
}

std::optional<int64_t> FakeCall::answer(const Question& question) {
  using enum Question::Kind;
  guards.push_back(question);
  if (question.kind == ValueIfSteady && !scalars_are_steady) return std::nullopt;
  const double first = number(question.scalar);
  const double second = question.other >= 0 ? number(question.other) : question.number;
  switch (question.kind) {
    case Equal:
      return first == second;
    case Less:
      return first < second;
    case Greater:
      return first > second;
    case Difference:
      return std::bit_cast<int64_t>(first - second);
    default:
      return inputs.scalars[question.scalar];
  }
}

std::vector<Array> run_all(std::string_view name, const FakeArguments& arguments) {
  return FakeCall(arguments).run(name);
}

Array run(std::string_view name, const FakeArguments& arguments) {
  return run_all(name, arguments).at(0);
}

std::optional<std::string> decline_reason(std::string_view name, const FakeArguments& arguments) {
  try {
    run_all(name, arguments);
    return std::nullopt;
  } catch (const lowering::Declined& declined) {
    return declined.what();
  }
}

::testing::AssertionResult is_close(const Array& actual, const Array& expected) {
  const auto close = [](double a, double b) {
    if (!std::isfinite(b)) return a == b || (std::isnan(a) && std::isnan(b));
    return std::abs(a - b) <= 1e-5 * (1 + std::abs(b));
  };
  if (actual.type == expected.type &&
      std::ranges::equal(actual.numbers(), expected.numbers(), close)) {
    return ::testing::AssertionSuccess();
  }
  const auto text = [](const Array& array) {
    return join_text(array.type, " ", ::testing::PrintToString(array.numbers()));
  };
  return ::testing::AssertionFailure() << text(actual) << ", not " << text(expected);
}

}  // namespace quickmatch::testing
