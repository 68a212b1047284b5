#include "cpu/decompose/quantized_matmul.h"

#include <algorithm>
#include <bit>
#include <cmath>

#include "cpu/decompose/matmul.h"
#include "cpu/fusion/inlining.h"

namespace quickmatch::cpu {
namespace {

using enum DType;

// body * scales[0] * scales[1] * ...
struct Scaled {
  Formula body;
  std::vector<Formula> scales;
};

// codes - zero
struct Integers {
  Formula codes;
  std::optional<Formula> zero;
};

const Formula& without_widening(const Formula& formula) {
  const Formula* inner = &formula;
  while (inner->op == Op::Convert && is_exact_conversion(inner->args[0].dtype, inner->dtype))
    inner = inner->args.data();
  return *inner;
}

std::optional<Integers> as_integers(const Formula& formula) {
  const Formula& plain = without_widening(formula);
  if (is_byte(plain.dtype)) return Integers{plain};
  if (plain.op != Op::Sub) return std::nullopt;
  Integers integers{without_widening(plain.args[0]), without_widening(plain.args[1])};
  if (!is_byte(integers.codes.dtype) || !is_byte(integers.zero->dtype)) return std::nullopt;
  return integers;
}

bool is_from_constant_bytes(const Formula& formula) {
  if (formula.op != Op::View) return std::ranges::any_of(formula.args, is_from_constant_bytes);
  return is_byte(formula.dtype) && formula.source.op() == Op::Parameter &&
         formula.source.node().ints[1] == 0;
}

// One matmul, over loops that suit both of its operands' formulas.
class Expansion {
 public:
  Expansion(const Target& target, const ArgumentBounds& bounds, Dims shape, int first_reduced,
            DType result)
      : target_(target),
        bounds_(bounds),
        shape_(std::move(shape)),
        first_reduced_(first_reduced),
        result_(result) {}

  Value with_integers(const Formula& a, const Formula& b) const {
    const Scaled x = factor(simplified(a), false);
    const Scaled w = factor(simplified(b), true);
    const std::optional<Integers> p = as_integers(x.body);
    const std::optional<Integers> q = as_integers(w.body);
    const bool may_overflow = result_ != I32 && points(reduced()) > kMaxByteTerms;
    if (!p || !q || may_overflow || (p->zero && (p->zero->axes & reduced()))) return {};

    const auto [row_type, column_type] = operand_types(*q);
    Formula weights = q->codes;
    if (q->zero)
      weights = Formula::apply(Op::Sub, I32, {weights.converted(I32), q->zero->converted(I32)});
    // The activations are shifted into the instruction's range, and that joins their zero point.
    const int64_t shift =
        row_type == I16 ? 0 : Bounds::of(row_type).min - Bounds::of(p->codes.dtype).min;
    Value rows = p->codes.build(p->codes.axes);
    rows = convert(shift == 0 ? rows : convert(rows, I32) + shift, row_type);
    // What is summed must not depend on the rows, since it is prepacked.
    Value totals;
    if (p->zero || shift != 0) {
      const Value terms = weights.converted(I32).build(b.axes);
      totals = scaled_sum(p->zero ? terms : terms * shift, w, b.axes);
    }
    const Value columns =
        weights.converted(column_type).build(is_from_constant_bytes(b) ? kAll : b.axes);
    Value result = scaled_sum(dot_term(rows, columns), w, kAll);
    if (p->zero) {
      const Value offset = convert(p->zero->build(p->zero->axes), I32) + shift;
      totals = convert(offset, result.dtype()) * totals;
    }
    if (totals) result = result - totals;
    return finish(finish(convert(result, result_), x), w);
  }

  Value with_floats(Value a, const Window& index, const Formula& b) const {
    if (result_ != F32 || !is_from_constant_bytes(b)) return {};
    const int64_t rows = points(~b.axes);
    // With many rows the weights are unpacked just once, so a group's scale costs less there.
    const bool has_few_rows = rows <= target_.tuning.narrow.few_rows;
    const Scaled w = factor(simplified(b), has_few_rows);
    const MatmulSize size{rows, points(b.axes & ~reduced()), points(reduced())};
    const DType dtype = stays_narrow(a.dtype(), size, target_) ? a.dtype() : F32;
    Value weights = w.body.converted(dtype).build(kAll);
    Value rows_in_type = convert(a, dtype);
    if (const Formula& codes = without_widening(w.body); has_few_rows && codes.dtype == I8) {
      // A signed field is cheaper to leave at the top of its word than to shift down again. The
      // activations make up for that power of two, exactly.
      const int shift = kWordBits - (fits_four_bits(bounds_of(codes), I8) ? 4 : 8);
      weights = convert(shift_left(codes.converted(I32).build(kAll), shift), F32);
      rows_in_type = rows_in_type * std::ldexp(1.0, -shift);
    }
    // They are converted once, and not for each block of weights.
    if (!rows_in_type.same_as(a)) a = stored_row_major(rows_in_type);
    const Value term = dot_term(view(a, index), weights);
    return finish(scaled_sum(term, w, kAll), w);
  }

 private:
  static constexpr AxisSet kAll = ~AxisSet{0};

  AxisSet reduced() const { return ~(only(first_reduced_) - 1); }

  int64_t points(AxisSet axes) const {
    int64_t count = 1;
    for (int axis = 0; axis < std::ssize(shape_); ++axis)
      count *= (axes & only(axis)) ? shape_[axis] : 1;
    return count;
  }

  Bounds bounds_of(const Formula& bytes) const {
    const bool is_argument = bytes.op == Op::View && bytes.source.op() == Op::Parameter;
    const auto known = is_argument ? bounds_.find(bytes.source.node().ints[0]) : bounds_.end();
    return known == bounds_.end() ? Bounds::of(bytes.dtype) : known->second;
  }

  // Without the zero points that are known to be zero.
  Formula simplified(Formula formula) const {
    for (Formula& arg : formula.args) arg = simplified(std::move(arg));
    if (formula.op != Op::Sub) return formula;
    const Formula& zero = without_widening(formula.args[1]);
    return is_byte(zero.dtype) && bounds_of(zero) == Bounds{} ? formula.args[0] : formula;
  }

  // Takes out the factors that are constant along the whole sum, or if allowed, along a group.
  Scaled factor(const Formula& formula, bool allows_groups) const {
    const auto is_scale = [&](const Formula& part) {
      if (!(part.axes & reduced())) return true;
      const AxisSet group = ~(std::bit_floor(part.axes) * 2 - 1);
      return allows_groups && points(group) >= target_.tuning.narrow.min_group;
    };
    if (formula.op == Op::Mul && formula.dtype == F32) {
      for (const int side : {1, 0}) {
        if (!is_scale(formula.args[side])) continue;
        Scaled rest = factor(formula.args[1 - side], allows_groups);
        rest.scales.push_back(formula.args[side]);
        return rest;
      }
    } else if (formula.op == Op::Select) {
      const Scaled first = factor(formula.args[1], allows_groups);
      const Scaled second = factor(formula.args[2], allows_groups);
      if (first.scales == second.scales) {
        return {
            Formula::apply(Op::Select, formula.dtype, {formula.args[0], first.body, second.body}),
            first.scales};
      }
    }
    return {formula};
  }

  // Those of the fastest dot instruction that can hold the weights. The choice must not depend on
  // the number of rows, as it decides how the weights are packed.
  std::pair<DType, DType> operand_types(const Integers& weights) const {
    const Bounds codes = bounds_of(weights.codes);
    const Bounds zero = weights.zero ? bounds_of(*weights.zero) : Bounds{};
    const Bounds range{codes.min - zero.max, codes.max - zero.min};
    const bool has_nibbles =
        !weights.zero && weights.codes.dtype == I8 && fits_four_bits(codes, I8);
    for (const Dot& dot : target_.dots) {
      if (is_integer(dot->b) && Bounds::of(dot->b).contains(range) &&
          (has_nibbles || !dot->needs_nibbles())) {
        return {dot->a, dot->b};
      }
    }
    return {I16, I16};
  }

  Value dot_term(Value rows, Value columns) const {
    return pointwise(Op::DotTerm, {broadcast_to(rows, shape_), broadcast_to(columns, shape_)});
  }

  // The sum of the terms times their groups' scales.
  Value scaled_sum(Value terms, const Scaled& weights, AxisSet span) const {
    Value scale;
    for (const Formula& each : weights.scales) {
      if (each.axes & reduced()) scale = scale ? scale * each.build(span) : each.build(span);
    }
    if (scale) terms = convert(terms, F32) * scale;
    Dims shape = terms.shape();
    Dims dims;
    for (int axis = first_reduced_; axis < std::ssize(shape_); ++axis) {
      dims.push_back(axis);
      shape[axis] = shape_[axis];
    }
    return sum(broadcast_to(terms, shape), dims, true);
  }

  // Applies the scales that belong to a whole row or column.
  Value finish(Value result, const Scaled& operand) const {
    for (const Formula& scale : operand.scales) {
      if (!(scale.axes & reduced())) result = result * scale.build(~reduced());
    }
    return result;
  }

  const Target& target_;
  const ArgumentBounds& bounds_;
  Dims shape_;  // of the loops: the batch, the rows, the columns, and then those of the sum
  int first_reduced_;
  DType result_;
};

}  // namespace

Value QuantizedMatmuls::expand(Value a, Value b) {
  const DType result = accumulator_of(a.dtype());
  if ((result != F32 && result != I32) || !reader_.is_dequantized(b)) return {};
  std::array<Window, 2> windows = Contraction::of_matmul(a, b).windows();
  const Dims shape(DimsRef(windows[0].shape).drop_back());
  int first_reduced = windows[0].rank() - 1;
  const bool has_integer_rows = reader_.is_dequantized(a);
  while (true) {
    std::optional<Split> split;
    const Formula weights = reader_.read(b, windows[1], split);
    const Formula rows = has_integer_rows ? reader_.read(a, windows[0], split) : Formula();
    if (split) {
      for (Window& window : windows) window.split(split->axis, split->factor);
      first_reduced += split->axis < first_reduced ? 1 : 0;
      continue;
    }
    const Expansion expansion(target_, bounds_, windows[0].shape, first_reduced, result);
    Value product = has_integer_rows ? expansion.with_integers(rows, weights) : Value();
    if (!product) product = expansion.with_floats(a, windows[0], weights);
    return product ? reshape(product, shape) : product;
  }
}

}  // namespace quickmatch::cpu
