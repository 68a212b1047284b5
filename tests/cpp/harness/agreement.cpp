#include "harness/agreement.h"

#include <algorithm>
#include <cmath>
#include <iomanip>

#include "ir/number.h"
#include "support/errors.h"

namespace quickmatch::testing {
namespace {

using enum Agreement;

template <typename Test>
bool all(const Array& x, Test test) {
  return std::ranges::all_of(x.numbers(), test);
}

bool is_finite(double x) { return std::isfinite(x); }
bool is_nonzero(double x) { return x != 0; }
bool is_not_nan(double x) { return !std::isnan(x); }
bool is_not_negative(double x) { return !(x < 0); }
// So far from overflow and underflow that a small error cannot cause either.
bool is_moderate(double x) { return !std::isnormal(x) || std::abs(std::ilogb(x)) < 50; }

double largest_finite(const Array& x) {
  double largest = 0;
  for (const double each : x.numbers()) {
    if (is_finite(each)) largest = std::max(largest, std::abs(each));
  }
  return largest;
}

// A bound on x's finite elements, in units of a power of two that divides them all.
double span_of(const Array& x) {
  for (const double units : {1.0, 4.0, 16.0, 256.0}) {
    if (all(x, [&](double each) {
          return !is_finite(each) || std::trunc(each * units) == each * units;
        })) {
      return std::max(largest_finite(x), 1.0) * units;
    }
  }
  return INFINITY;
}

class Judge {
 public:
  Judge(Value node, const Interpreter& values, std::span<const Agreement> earlier)
      : node_(node), values_(values), earlier_(earlier) {
    for (const NodeId operand : node.node().operands) worst_ = std::max(worst_, earlier[operand]);
  }

  Agreement verdict() const {
    const Op op = node_.op();
    if (worst_ == Unspecified) return worst_;
    if (op == Op::Attention || op == Op::AttentionGrad) return attention();
    if (moves_elements(op)) return worst_;
    if (worst_ == Rough) return Unspecified;
    const Agreement agreement = is_float(node_.dtype()) ? of_floats() : of_integers();
    return agreement == Close && !all(result(), is_moderate) ? Unspecified : agreement;
  }

 private:
  static bool moves_elements(Op op) {
    return op < Op::Neg || op == Op::Neg || op == Op::Abs || op == Op::Select || op == Op::View ||
           op == Op::Update || op == Op::Concat || op == Op::Gather || op == Op::Call ||
           op == Op::Result;
  }
  const Array& result() const { return values_[node_.id()]; }
  const Array& operand(int index) const { return values_[node_.operand(index).id()]; }
  Agreement agreement(int index) const { return earlier_[node_.operand(index).id()]; }
  static Agreement only_if(bool condition, Agreement agreement) {
    return condition ? agreement : Unspecified;
  }
  bool has_sure_signs(int index) const {
    return agreement(index) == Exact || all(operand(index), is_nonzero);
  }

  Agreement of_integers() const {
    if (worst_ > Equal) return Unspecified;
    const DType dtype = node_.dtype();
    const auto fits = [&](double x) {
      return std::abs(x) < 0x1p62 && (is_signed(dtype) || x >= 0) &&
             wrap_to(dtype, static_cast<int64_t>(x)) == static_cast<int64_t>(x);
    };
    switch (node_.op()) {
      case Op::Div:
      case Op::Rem:
        return only_if(all(operand(1), is_nonzero), Exact);
      case Op::Convert:
        return only_if(
            dtype == DType::Bool || !is_float(operand(0).type.dtype) || all(operand(0), fits),
            Exact);
      case Op::Bitcast:
        return bitcast();
      default:
        return Exact;
    }
  }

  Agreement of_floats() const {
    const auto terms = [&](int index) { return static_cast<double>(operand(index).size()); };
    const double results = std::max(1.0, static_cast<double>(result().size()));
    switch (node_.op()) {
      case Op::Sqrt:
      case Op::Mul:
      case Op::DotTerm:
        return worst_;
      case Op::Div:
        return only_if(has_sure_signs(1), worst_);
      case Op::Min:
      case Op::Max:
        return std::max(worst_, Equal);
      case Op::Add:
        return only_if(worst_ <= Equal ||
                           (all(operand(0), is_not_negative) && all(operand(1), is_not_negative)),
                       worst_);
      case Op::Sub:
      case Op::Rem:
      case Op::Floor:
      case Op::Ceil:
      case Op::Round:
      case Op::Trunc:
      case Op::Convert:
        return only_if(worst_ <= Equal, worst_);
      case Op::MulAdd:  // which may round once or twice
        return sum_of_products(span_of(operand(2)));
      case Op::Bitcast:
        return bitcast();
      case Op::Scatter:
        return combined({&operand(0), &operand(1)}, terms(2) + 1);
      case Op::Reduce:
        return combined({&operand(0)}, terms(0) / results);
      case Op::Scan:
        return combined({&operand(0)}, static_cast<double>(node_.size(node_.node().ints[1])));
      case Op::Dot:
        return sum_of_products(static_cast<double>(operand(0).type.shape.back()));
      case Op::Conv:
      case Op::ConvInputGrad:
      case Op::ConvWeightGrad:  // Padding times infinity may be zero or NaN.
        return only_if(all(operand(0), is_finite) && all(operand(1), is_finite),
                       sum_of_products(std::min(terms(0), terms(1))));
      case Op::Pow:
      case Op::Atan2:
        return only_if(worst_ <= Equal && has_sure_signs(0) && has_sure_signs(1) && is_tame(),
                       Close);
      default:
        return only_if(worst_ <= Equal && is_tame(), Close);
    }
  }

  // Whether an approximate function's operands keep it from underflowing to zero.
  bool is_tame() const {
    const double limit = node_.op() == Op::Pow ? 8 : node_.op() == Op::Exp ? 32 : 1e4;
    return std::ranges::all_of(node_.node().operands, [&](NodeId id) {
      return largest_finite(values_[id]) <= limit && all(values_[id], is_moderate);
    });
  }

  Agreement bitcast() const {
    return only_if(worst_ <= Equal && has_sure_signs(0) && node_.dtype() != DType::Bool &&
                       all(operand(0), is_not_nan) && all(result(), is_not_nan),
                   Exact);
  }

  // Where no partial sum can round, every order gives the same.
  Agreement sum_of_products(double count) const {
    const double bound = span_of(operand(0)) * span_of(operand(1)) * (count + 1);
    return only_if(worst_ <= Equal && bound < 0x1p23, Equal);
  }

  Agreement combined(std::initializer_list<const Array*> terms, double count) const {
    const Combiner combiner = node_.node().combiner();
    if (combiner == Combiner::Replace) return worst_;
    if (combiner == Combiner::Min || combiner == Combiner::Max) return std::max(worst_, Equal);
    const auto stays_in_range = [&](double x) {
      return !is_finite(x) || x == 0 || std::abs(std::log2(std::abs(x))) * count < 100;
    };
    double bound = count;
    bool is_stable = count < 1000;
    for (const Array* term : terms) {
      bound *= span_of(*term);
      is_stable = is_stable && (combiner == Combiner::Add ? all(*term, is_not_negative)
                                                          : all(*term, stays_in_range));
    }
    if (combiner == Combiner::Add && worst_ <= Equal && bound < 0x1p23) return Equal;
    return only_if(is_stable, Close);
  }

  Agreement attention() const {
    const AttentionInputs inputs = AttentionInputs::of(node_);
    const auto is_small = [&](Value x, bool may_mask) {
      return earlier_[x.id()] <= Equal && all(values_[x.id()], [&](double each) {
               return std::abs(each) <= 4 || (may_mask && each == -INFINITY);
             });
    };
    const bool has_small_inputs = is_small(inputs.query, false) && is_small(inputs.key, false) &&
                                  is_small(inputs.value, false) &&
                                  (!inputs.bias || is_small(inputs.bias, true));
    return only_if(
        has_small_inputs && (node_.op() == Op::Attention || is_small(node_.operand(0), false)),
        Rough);
  }

  Value node_;
  const Interpreter& values_;
  std::span<const Agreement> earlier_;
  Agreement worst_ = Exact;
};

}  // namespace

Agreement agreement_of(Value node, const Interpreter& values, std::span<const Agreement> earlier) {
  return Judge(node, values, earlier).verdict();
}

std::optional<std::string> disagreement(const Array& expected, const Array& actual,
                                        Agreement agreement) {
  if (expected.type != actual.type) return join_text(actual.type, " should be ", expected.type);
  const double relative = expected.type.dtype == DType::F64 ? 1e-11 : 1e-4;
  const double scale = agreement == Rough ? std::max(largest_finite(expected), 8.0) : 0;
  for (int64_t index = 0; index < expected.size(); ++index) {
    if (expected.words[index] == actual.words[index]) continue;
    const double wanted = expected.number(index);
    const double found = actual.number(index);
    if (std::isnan(wanted) && std::isnan(found)) continue;
    const double allowed = agreement < Close ? 0 : relative * std::max(std::abs(wanted), scale);
    if (is_float(expected.type.dtype) && agreement > Exact && is_finite(wanted) &&
        std::abs(found - wanted) <= allowed) {
      continue;
    }
    return join_text(std::setprecision(17), "element ", index, " of ", expected.type, " is ", found,
                     " and should be ", wanted);
  }
  return std::nullopt;
}

}  // namespace quickmatch::testing
