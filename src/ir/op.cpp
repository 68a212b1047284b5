#include "ir/op.h"

#include <iterator>

#include "support/errors.h"

namespace quickmatch {
namespace {

using enum Accepts;

// In the order of Op: name, operands, accepted types, commutative, cost, HLO, StableHLO.
constexpr OpInfo kOps[] = {
    {"parameter", 0, Any, false, 0, "parameter", ""},
    {"scalar", 0, Any, false, 0, "parameter", ""},
    {"constant", 0, Any, false, 0, "constant", "constant"},
    {"iota", 0, Any, false, 1, "iota", "iota"},
    {"neg", 1, Numbers, false, 1, "negate", "negate"},
    {"abs", 1, Numbers, false, 1, "abs", "abs"},
    {"sqrt", 1, Floats, false, 12, "sqrt", "sqrt"},
    {"exp", 1, Floats, false, 16, "exponential", "exponential"},
    {"expm1", 1, Floats, false, 20, "exponential-minus-one", "exponential_minus_one"},
    {"log", 1, Floats, false, 24, "log", "log"},
    {"log1p", 1, Floats, false, 30, "log-plus-one", "log_plus_one"},
    {"sin", 1, Floats, false, 24, "sine", "sine"},
    {"cos", 1, Floats, false, 24, "cosine", "cosine"},
    {"tan", 1, Floats, false, 40, "tan", "tan"},
    {"tanh", 1, Floats, false, 24, "tanh", "tanh"},
    {"erf", 1, Floats, false, 24, "erf", ""},
    {"floor", 1, Floats, false, 1, "floor", "floor"},
    {"ceil", 1, Floats, false, 1, "ceil", "ceil"},
    {"round", 1, Floats, false, 1, "round-nearest-even", "round_nearest_even"},
    {"trunc", 1, Floats, false, 1, "", ""},
    {"add", 2, Numbers, true, 1, "add", "add"},
    {"sub", 2, Numbers, false, 1, "subtract", "subtract"},
    {"mul", 2, Numbers, true, 1, "multiply", "multiply"},
    {"div", 2, Numbers, false, 10, "divide", "divide"},
    {"rem", 2, Numbers, false, 100, "remainder", "remainder"},
    {"pow", 2, Floats, false, 100, "power", "power"},
    {"atan2", 2, Floats, false, 60, "atan2", "atan2"},
    {"min", 2, Ordered, true, 2, "minimum", "minimum"},
    {"max", 2, Ordered, true, 2, "maximum", "maximum"},
    {"and", 2, Bits, true, 1, "and", "and"},
    {"or", 2, Bits, true, 1, "or", "or"},
    {"xor", 2, Bits, true, 1, "xor", "xor"},
    {"shl", 2, Integers, false, 1, "shift-left", "shift_left"},
    {"shr", 2, Integers, false, 1, "shift-right-arithmetic", "shift_right_arithmetic"},
    {"eq", 2, Ordered, true, 1, "compare", "compare"},
    {"ne", 2, Ordered, true, 1, "compare", "compare"},
    {"lt", 2, Ordered, false, 1, "compare", "compare"},
    {"le", 2, Ordered, false, 1, "compare", "compare"},
    {"mul_add", 3, Floats, false, 1, "", ""},
    {"select", 3, Any, false, 1, "select", "select"},
    {"convert", 1, Any, false, 1, "convert", "convert"},
    {"dot_term", 2, Factors, false, 1, "", ""},
    {"random_bits", 2, Integers, false, 80, "", ""},
    {"bitcast", 1, Any, false, 0, "bitcast-convert", "bitcast_convert"},
    {"view", 1, Any, false, 0, "", ""},
    {"update", 2, Any, false, 0, "", ""},
    {"concat", -1, Any, false, 0, "concatenate", "concatenate"},
    {"gather", -1, Any, false, 4, "gather", "gather"},
    {"scatter", -1, Any, false, 0, "scatter", "scatter"},
    {"reduce", 1, Ordered, false, 0, "reduce", "reduce"},
    {"scan", 1, Ordered, false, 0, "reduce-window", "reduce_window"},
    {"sort", 1, Integers, false, 0, "sort", "sort"},
    {"assign", 1, Floats, false, 0, "", ""},
    {"fft", 1, Floats, false, 0, "fft", "fft"},
    {"shard", 1, Any, false, 0, "custom-call", "custom_call"},
    {"dot", 2, Factors, false, 0, "dot", "dot_general"},
    {"conv", 2, Factors, false, 0, "convolution", "convolution"},
    {"conv_input_grad", 2, Factors, false, 0, "", ""},
    {"conv_weight_grad", 2, Factors, false, 0, "", ""},
    {"attention", -1, FloatFactors, false, 0, "", ""},
    {"attention_grad", -1, FloatFactors, false, 0, "", ""},
    {"call", -1, Any, false, 0, "custom-call", "custom_call"},
    {"result", 1, Any, false, 0, "get-tuple-element", ""},
    {"check", 1, Any, false, 0, "", ""},
};
static_assert(std::size(kOps) == kOpCount);

}  // namespace

const OpInfo& info(Op op) { return kOps[static_cast<int>(op)]; }

bool accepts(Accepts kind, DType dtype) {
  switch (kind) {
    case Any:
      return true;
    case Ordered:
      return !is_half(dtype);
    case Numbers:
      return !is_half(dtype) && dtype != DType::Bool;
    case Floats:
      return is_float(dtype) && !is_half(dtype);
    case Bits:
      return !is_float(dtype);
    case Integers:
      return is_integer(dtype);
    case Factors:
      return dtype != DType::Bool;
    case FloatFactors:
      return is_float(dtype);
  }
  return false;
}

Op op_of(Combiner combiner) {
  constexpr Op kFolds[] = {Op::Add, Op::Mul, Op::Min, Op::Max};
  invariant(combiner != Combiner::Replace, "replace is not an operation");
  return kFolds[static_cast<int>(combiner)];
}

}  // namespace quickmatch
