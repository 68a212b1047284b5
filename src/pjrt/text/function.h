// A function made of XLA's operations. It can be written out as HLO or as StableHLO.
#pragma once

#include <memory>
#include <string>
#include <variant>
#include <vector>

#include "ir/op.h"
#include "ir/sharding.h"
#include "ir/type.h"

namespace quickmatch::pjrt {

struct Function;

// In the shapes of a function that is only written out, and never compiled here.
inline constexpr int64_t kDynamicSize = -1;

// What an instruction does, with its attributes. The meanings are XLA's.
namespace form {

struct Parameter {
  int64_t index;
  int64_t aliased_result = -1;  // the result that may take over its memory
};
struct Constant {
  int64_t word;  // as in a Constant node
};
struct Iota {};
struct Elementwise {
  Op op;  // a pointwise primitive, or Bitcast
};
struct Reshape {};
struct Broadcast {
  Dims dims;
};
struct Transpose {
  Dims order;
};
struct Reverse {
  Dims dims;
};
struct Slice {
  Dims start, limit, step;
};
struct Pad {  // (x, fill)
  Dims low, high, interior;
};
struct DynamicSlice {};        // (x, start...)
struct DynamicUpdateSlice {};  // (x, part, start...)
struct Concat {
  int64_t dim;
};
// The last dimension of `indices` runs over the leading dimensions of x, which are collapsed.
struct Gather {};  // (x, indices), and the sizes of a slice if they are dynamic
struct Scatter {   // (x, indices, updates)
  Combiner combiner;
  bool is_unique = false;
};
struct Reduce {  // (x, identity)
  Combiner combiner;
  Dims dims;
};
struct ReduceWindow {  // (x, identity)
  Combiner combiner;
  Dims size, stride, dilation, low;
};
struct Sort {  // (keys, positions), stably by the keys along the last dimension; it has both
               // results
  std::shared_ptr<const Function> comparator;
};
struct Fft {  // as the primitive
  FftKind kind;
};
struct Dot {  // as the primitive, but the result may be wider than the operands
  bool allows_tf32 = false;
};
struct Convolution {
  // The two dimensions before the spatial ones, of the input, the kernel and the result.
  std::string_view input = "bf", kernel = "oi", output = "bf";
  Dims stride, low, high, input_dilation, kernel_dilation;
  int64_t feature_groups = 1, batch_groups = 1;
};
// (query, key, value) -> output, log-sum-exp. Or, for the gradient,
// (query, key, value, log-sum-exp, dy, output) -> dq, dk, dv. All but the log-sum-exp are halves.
struct CudnnAttention {
  bool is_gradient, is_causal;
  double scale;
};
struct Call {
  std::string name;
  std::vector<Type> results;
};
struct While {  // its results have the types of its operands
  std::shared_ptr<const Function> condition, body;
};
struct Shard {  // as the primitive
  Sharding sharding;
};
struct Generic {  // an operation that only StableHLO has, with its attributes as text
  std::string name;
  std::string attributes;
};
struct Result {  // of an instruction with several, whose own type means nothing
  int64_t index;
};

}  // namespace form

using Form =
    std::variant<form::Parameter, form::Constant, form::Iota, form::Elementwise, form::Reshape,
                 form::Broadcast, form::Transpose, form::Reverse, form::Slice, form::Pad,
                 form::DynamicSlice, form::DynamicUpdateSlice, form::Concat, form::Gather,
                 form::Scatter, form::Reduce, form::ReduceWindow, form::Sort, form::Fft, form::Dot,
                 form::Convolution, form::CudnnAttention, form::Call, form::While, form::Shard,
                 form::Generic, form::Result>;

struct Instruction {
  Form form;
  Type type;
  std::vector<int> operands;
};

// A handle to an instruction.
struct Term {
  Function* function = nullptr;
  int id = -1;

  Type type() const;
  DType dtype() const { return type().dtype; }
  Dims shape() const { return type().shape; }
};
using Terms = std::vector<Term>;

// The parameters come first and in order, and operands come before their users.
struct Function {
  std::vector<Instruction> instructions;
  int parameter_count = 0;
  std::vector<int> results;

  Term add(Form form, Type type, const Terms& operands = {});
  Terms add_parameters(const std::vector<Type>& types);
  // Sets the results, and removes dead instructions other than calls. This invalidates all Terms.
  void finish(const Terms& values);

  const Type& type_of(int id) const { return instructions[id].type; }
  std::vector<Type> types_of(const std::vector<int>& ids) const;
  std::vector<Type> parameter_types() const;
};

// Each of these returns its operand if the operation would be a no-op.
Term reshaped(Term x, DimsRef shape);
Term broadcast(Term x, DimsRef shape, DimsRef dims = {});  // dimension d of x becomes dims[d]
Term transposed(Term x, DimsRef order);
Term reversed(Term x, DimsRef dims);
Term converted(Term x, DType dtype);
Term joined(const Terms& parts, int64_t dim);
// The same bytes with another type. Any byte but zero is a true bool.
Term reinterpreted(Term x, const Type& type);

Term apply(Op op, Term a, Term b);                // arithmetic on two values of one type
Term integer(Function& function, int64_t value);  // i64[]
Term zeros(Function& function, const Type& type);
Terms results_of(Term call_or_while, const std::vector<Type>& types);

// first, first + 1, ..., end - 1
Dims counting(int64_t first, int64_t end);

}  // namespace quickmatch::pjrt
