// The primitives, their meaning and their properties. `ints` is Node::ints.
#pragma once

#include <cstdint>
#include <string_view>

#include "ir/type.h"

namespace quickmatch {

enum class Op : uint8_t {
  // Leaves.
  Parameter,  // Argument ints[0] of the executable. If ints[1], its memory is donated.
  Scalar,     // Word ints[0] of the scalars given with each run; i64[] or f64[].
  Constant,   // Rank 0. ints[0] is the value, or for floats the bits of the value as a double.
  Iota,       // Rank 1, i32 or i64: 0, 1, 2, ...

  // Pointwise. Each operand has the result's shape or rank 0. Floats follow IEEE 754 and are never
  // contracted or reassociated; integers wrap around. Nothing traps.
  Neg,
  Abs,
  Sqrt,
  Exp,
  Expm1,
  Log,
  Log1p,
  Sin,
  Cos,
  Tan,
  Tanh,
  Erf,
  Floor,
  Ceil,
  Round,  // to nearest, ties to even
  Trunc,
  Add,
  Sub,
  Mul,
  Div,  // Integers truncate. Division by zero gives an unspecified value; MIN / -1 is MIN.
  Rem,  // Takes the dividend's sign, as C's % and fmod do.
  Pow,
  Atan2,
  Min,  // These two propagate NaN.
  Max,
  And,
  Or,
  Xor,
  Shl,  // A count outside [0, bits) shifts everything out.
  Shr,  // Arithmetic for signed types.
  Eq,
  Ne,
  Lt,
  Le,
  MulAdd,   // a * b + c, rounded once where the processor can.
  Select,   // (bool condition, if true, if false)
  Convert,  // As PyTorch's CPU casts do. To bool it is x != 0.
  // (row operand, column operand): one term of a contraction that a backend has taken apart. It is
  // their product in the accumulator type. Summed by a dot instruction, it may flush denormals.
  DotTerm,
  RandomBits,  // (i64 key, i64 counter) -> u32: the first word of Threefry-2x32 with 13 rounds.

  // Movement.
  Bitcast,  // The same bytes with another type. With elements of equal size, the shape is kept.
  View,     // (x) read through a Window over x's elements; ints = offset, strides.
  Update,   // (x, part): x with `part` written through an injective Window; ints as for View.
  Concat,   // Along dimension ints[0].
  // (x, i0 .. ik): x is [d0 .. dk, rest...] and the integer indices share a shape S. The result is
  // [S..., rest...]. Each index is clamped to its dimension; use Check to refuse bad ones.
  Gather,
  // (x, updates, i0 .. ik): x with updates [S..., rest...] combined in, in row-major order of S,
  // by Combiner ints[0]. Indices are as for Gather.
  Scatter,

  // Reductions.
  Reduce,  // By Combiner ints[0], over the increasing dimensions ints[1...], which are dropped.
  Scan,    // The inclusive running Combiner ints[0] along dimension ints[1].

  // (keys [batch, n] of u32 or u64) -> i64 [batch, k]: the positions of each row's k least keys, in
  // the SortOrder ints[0].
  Sort,

  // (costs [batch, rows, columns]) -> i64 [batch, rows], where rows <= columns: a column of its own
  // for each row, at the least total cost. Sums are taken in f64. A matrix gives -1 throughout if
  // it has a NaN or -infinity, or if every choice meets +infinity. Ties may fall either way.
  Assign,

  // The discrete Fourier transform FftKind ints[0] of each row, for a plugin alone. Real rows are
  // [batch, n], and complex ones [batch, n, 2].
  Fft,

  // (x) -> x, with the Sharding whose tiles and then devices are the ints. For a plugin alone.
  Shard,

  // Contractions, which stay whole until a backend takes them. Their operands share a type, except
  // that u8 may meet i8, and their results have its accumulator type: f32 for the half types, and
  // i32 for bytes and i16.
  Dot,             // [batch..., m, k] x [batch..., k, n]
  Conv,            // (x [n, c, space...], w [o, c / groups, kernel...]); ints are a ConvSpec.
  ConvInputGrad,   // (dy, w) -> dx, which is also the transposed convolution
  ConvWeightGrad,  // (dy, x) -> dw
  Attention,       // See AttentionInputs in builder.h. Results: output, log-sum-exp.
  AttentionGrad,   // (dy, output, log-sum-exp, Attention's operands). Results: dq, dk, dv.

  Call,    // Graph::host_call(ints[0]) on the operands.
  Result,  // Result ints[0] of a Call, Attention or AttentionGrad, whose own type means nothing.
  Check,   // (bool[] ok): the run throws CheckFailed with this node's origin unless ok.
};
inline constexpr int kOpCount = static_cast<int>(Op::Check) + 1;

// How Reduce, Scan and Scatter fold values. On bool only Min (all) and Max (any) apply, and only
// Scatter can Replace.
enum class Combiner : uint8_t { Add, Mul, Min, Max, Replace };

// A backend may give the Stable order for any of these.
enum class SortOrder : uint8_t {
  Stable,       // ascending, with equal keys in the order of their positions
  Unstable,     // ascending, for a whole sort
  TopSorted,    // ascending, for a top-k
  TopUnsorted,  // any
};

// The inverses divide by n. Of the spectrum of n real numbers, n / 2 + 1 are kept.
enum class FftKind : uint8_t { Forward, Inverse, FromReal, ToReal };

// The element types that an operation's (first data) operand may have.
enum class Accepts : uint8_t {
  Any,
  Ordered,  // all but the half types
  Numbers,  // integers, f32 and f64
  Floats,   // f32 and f64
  Bits,     // bool and integers
  Integers,
  Factors,       // all but bool
  FloatFactors,  // floats, the half types included
};

struct OpInfo {
  std::string_view name;
  int8_t operands;  // or -1 if their number varies
  Accepts accepts;
  bool commutative;
  uint8_t cost;                // of one element of a pointwise operation, in additions
  std::string_view hlo;        // empty where the operation must be decomposed
  std::string_view stablehlo;  // likewise
};

const OpInfo& info(Op op);
bool accepts(Accepts kind, DType dtype);
Op op_of(Combiner combiner);  // Add, Mul, Min or Max

constexpr bool is_pointwise(Op op) { return op >= Op::Neg && op <= Op::RandomBits; }
constexpr bool is_comparison(Op op) { return op >= Op::Eq && op <= Op::Le; }
constexpr bool has_many_results(Op op) {
  return op == Op::Call || op == Op::Attention || op == Op::AttentionGrad;
}

}  // namespace quickmatch
