// How an ATen operation becomes IR. Nothing here needs PyTorch's headers.
//
//   lower("silu_backward", [](Value grad, Value x) { ... return value; });
//
// A lowering runs once for each signature (shapes, strides, types, plain arguments and guards), on
// a graph of its own. That graph gives the results' shapes, and is copied for each recorded call.
//
// If a lowering throws, the call falls back to PyTorch's CPU kernel, which raises eager's own
// exception if the arguments are invalid. If eager accepts them, the exception had to be Declined:
// any other is reported as a bug in Quickmatch. A structured operator's C++ meta function has
// already validated the arguments; any other lowering must throw on all that eager refuses.
#pragma once

#include <array>
#include <functional>
#include <optional>
#include <stdexcept>
#include <string>
#include <string_view>
#include <tuple>
#include <variant>
#include <vector>

#include "ir/builder.h"
#include "support/errors.h"

namespace quickmatch::lowering {

class Call;

// Something that a lowering asked about a scalar. With its answer it is a guard: the lowering's
// graph is reused for later calls only while every question has the same answer.
struct Question {
  enum class Kind : uint8_t { Equal, Less, Greater, Difference, Value, ValueIfSteady };
  Kind kind = Kind::Value;
  int scalar = 0;
  int other = -1;  // the scalar that it is compared with, or else `number`
  double number = 0;

  bool operator==(const Question&) const = default;
};

// A Python number or a 0-dim CPU tensor. Its value is an input of the graph, so it may change with
// every run. A comparison such as `alpha == 1` guards on its outcome alone, not on the value.
class Scalar {
 public:
  Scalar(Call& call, int index, DType dtype) : call_(&call), index_(index), dtype_(dtype) {}

  DType dtype() const { return dtype_; }  // Bool, I64 or F64
  Value as(DType dtype) const;            // rank 0

  // These guard on the exact value, so each new one costs a compilation.
  double real() const;
  int64_t integer() const;
  // Like real() for the first few values that this signature sees. Empty once it keeps changing.
  std::optional<double> if_steady() const;
  // Guards on the difference alone, so both scalars may go on changing together.
  double minus(const Scalar& other) const;

  bool operator==(double number) const { return ask(Question::Kind::Equal, -1, number); }
  bool operator<(double number) const { return ask(Question::Kind::Less, -1, number); }
  bool operator>(double number) const { return ask(Question::Kind::Greater, -1, number); }
  bool operator<=(double number) const { return *this < number || *this == number; }
  bool operator>=(double number) const { return *this > number || *this == number; }
  bool operator==(const Scalar& other) const { return ask(Question::Kind::Equal, other.index_, 0); }
  bool operator<(const Scalar& other) const { return ask(Question::Kind::Less, other.index_, 0); }
  bool operator<=(const Scalar& other) const { return *this < other || *this == other; }
  bool is_nan() const { return !ask(Question::Kind::Equal, index_, 0); }

 private:
  bool ask(Question::Kind kind, int other, double number) const;

  Call* call_;
  int index_;
  DType dtype_;
};

// A tensor argument: its value in logical order, and what else eager would know about it. An
// absent or undefined one is a null Value.
struct Tensor : Value {
  Dims strides;
  // A Python number in a tensor's place, of type Bool, I64 or F64. It counts least in promotion.
  bool is_number = false;
  std::optional<Scalar> scalar;  // set for those, and for 0-dim CPU tensors
  int operand = -1;              // which of the call's device tensors this is
};

// The strides of a result, where no structured meta function gives them. A result whose rank is
// not that of the tensor it follows, by default the first, is contiguous.
enum class Strides : uint8_t {
  Contiguous,
  Elementwise,   // as TensorIterator orders them, from all tensor arguments
  Preserve,      // the same order of dimensions, as empty_like gives
  MemoryFormat,  // channels-last if the tensor suggests that
};

// Bools are integers here, and floats are scalars.
using Argument = std::variant<std::monostate, Tensor, std::vector<Tensor>, Scalar,
                              std::vector<Scalar>, int64_t, Dims, DType, std::string>;

// The call being lowered. A lowering that needs it takes `Call&` as its first parameter.
class Call {
 public:
  struct Layout {
    int result;
    Strides strides;
    int operand;
    Dims order;  // if not empty, this decides
  };
  struct Write {
    int operand;
    Value value;
  };

  Graph graph;
  // The schema's, without out= tensors, generator, layout, device and pin_memory.
  std::vector<Argument> arguments;
  DType default_dtype = DType::F32;

  // The element type of the first out= tensor, if any. A lowering that asks must also check it.
  virtual std::optional<DType> out_dtype() = 0;
  // An i64[] that is drawn from the call's generator each time the call is recorded.
  virtual Value random_key() = 0;
  // PyTorch's CPU kernels pack int4 weights in blocks of columns as wide as four of their vectors.
  // This is that width, or zero where their layout is not known.
  virtual int64_t int4_block_columns() const = 0;

  // Overwrites an argument, such as a running mean. `value` has its shape and type.
  void write(const Tensor& target, Value value) { writes.push_back({target.operand, value}); }
  // Overrides the lowering's Strides for one result.
  void lay_out(int result, Strides strides, const Tensor& like) {
    layouts.push_back({result, strides, like.operand, {}});
  }
  // The same with the result's dimensions in memory order, outermost first.
  void lay_out(int result, DimsRef order) {
    layouts.push_back({result, Strides::Contiguous, -1, Dims(order)});
  }

  // Says that PyTorch's kernel is faster than this lowering is on the CPU. A large call then runs
  // that, while small calls, plugins, exports and strict mode keep the lowering.
  void prefer_cpu_kernel_if(bool is_faster) { prefers_cpu_kernel |= is_faster; }

  // The rest is for the bridge.
  virtual ~Call() = default;
  // 0 or 1 for a comparison, the bits of a difference, or else the scalar's own 64 bits.
  virtual std::optional<int64_t> answer(const Question& question) = 0;
  bool prefers_cpu_kernel = false;
  std::vector<Write> writes;
  std::vector<Layout> layouts;
};

// A lowering leaves the call to PyTorch's CPU kernel on purpose. what() is the reason, which strict
// mode and explain() show.
class Declined : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// Give a reason wherever eager accepts the call. A check that only repeats one of eager's needs
// none, since the user then sees eager's exception.
inline void decline_unless(bool is_supported,
                           const char* reason = "its lowering does not take these arguments") {
  if (!is_supported) throw Declined(reason);
}

// A parameter type that takes any argument.
struct Unused {};

struct Lowering {
  std::string name;
  Strides strides;
  std::function<std::vector<Value>(Call&)> build;
};
std::vector<Lowering>& lowerings();

namespace detail {

// Each reads an argument as one parameter type, and throws InternalError if the schema disagrees.
Value unpack(const Argument&, std::type_identity<Value>);
Tensor unpack(const Argument&, std::type_identity<Tensor>);
std::vector<Value> unpack(const Argument&, std::type_identity<std::vector<Value>>);
const std::vector<Tensor>& unpack(const Argument&, std::type_identity<std::vector<Tensor>>);
Scalar unpack(const Argument&, std::type_identity<Scalar>);
const std::vector<Scalar>& unpack(const Argument&, std::type_identity<std::vector<Scalar>>);
double unpack(const Argument&, std::type_identity<double>);
std::vector<double> unpack(const Argument&, std::type_identity<std::vector<double>>);
int64_t unpack(const Argument&, std::type_identity<int64_t>);
bool unpack(const Argument&, std::type_identity<bool>);
DimsRef unpack(const Argument&, std::type_identity<DimsRef>);
Dims unpack(const Argument&, std::type_identity<Dims>);
DType unpack(const Argument&, std::type_identity<DType>);
std::string_view unpack(const Argument&, std::type_identity<std::string_view>);
inline Unused unpack(const Argument&, std::type_identity<Unused>) { return {}; }
template <typename T>
std::optional<T> unpack(const Argument& argument, std::type_identity<std::optional<T>>) {
  if (std::holds_alternative<std::monostate>(argument)) return std::nullopt;
  return unpack(argument, std::type_identity<T>{});
}

inline std::vector<Value> flatten(Value value) { return {value}; }
inline std::vector<Value> flatten(std::vector<Value> values) { return values; }
template <typename Tuple>
  requires requires { std::tuple_size<Tuple>::value; }
std::vector<Value> flatten(const Tuple& values) {
  return std::apply([](const auto&... each) { return std::vector<Value>{each...}; }, values);
}

template <typename... Parameters, typename Function, size_t... Index, typename... Leading>
std::vector<Value> invoke(const Function& function, Call& call, std::index_sequence<Index...>,
                          Leading&... leading) {
  const auto run = [&] {
    return function(leading..., unpack(call.arguments.at(Index),
                                       std::type_identity<std::remove_cvref_t<Parameters>>{})...);
  };
  if constexpr (std::is_void_v<decltype(run())>) {
    run();
    return {};
  } else {
    return flatten(run());
  }
}

template <typename Function, typename Result, typename... Parameters>
std::vector<Value> apply(const Function& function, Call& call,
                         std::type_identity<std::function<Result(Parameters...)>>) {
  return invoke<Parameters...>(function, call, std::index_sequence_for<Parameters...>{});
}

template <typename Function, typename Result, typename... Parameters>
std::vector<Value> apply(const Function& function, Call& call,
                         std::type_identity<std::function<Result(Call&, Parameters...)>>) {
  return invoke<Parameters...>(function, call, std::index_sequence_for<Parameters...>{}, call);
}

void add(std::string_view names, Strides strides, std::function<std::vector<Value>(Call&)> build);

}  // namespace detail

// Lowers the ATen overloads in `names`, which spaces separate: "add.Tensor add.Scalar". Any one of
// an operation's functional, in-place and out= forms serves the others, and `_foreach_` forms are
// PyTorch's loops over them. CompositeImplicit operations never get here.
//
// `function` takes a prefix of Call::arguments, each as one of these, or a std::optional of it:
// - Tensor: Value or Tensor, which are null if it is absent, and also take a Scalar as a number.
// - Scalar, float: Scalar, which is data, or double, which is a guard on its value.
// - int, MemoryFormat: int64_t. bool: bool. str: std::string_view. ScalarType: DType.
// - int[], bool[]: DimsRef or Dims.
// - Any other list: a std::vector of the above.
// It returns the schema's tensor results in order: nothing, a Value, or a tuple, array or vector of
// them. A null Value is an undefined tensor. An in-place form's result is the new value of `self`.
template <typename Function>
void lower(std::string_view names, Strides strides, Function function) {
  detail::add(names, strides, [function](Call& call) {
    return detail::apply(function, call, std::type_identity<decltype(std::function{function})>{});
  });
}

// The same, with Strides::Elementwise if ATen tags the operation pointwise, else Contiguous.
template <typename Function>
void lower(std::string_view names, Function function) {
  lower(names, Strides::Contiguous, std::move(function));
}

// Registers lowerings at load time: `const Registrar activations([] { lower(...); ... });`
struct Registrar {
  explicit Registrar(void (*define)()) noexcept { define(); }
};

}  // namespace quickmatch::lowering
