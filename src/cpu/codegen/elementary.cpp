// Each function reduces its argument to a short interval and evaluates a polynomial there. The f32
// polynomials minimize the function's greatest relative error (Lawson's reweighted least squares,
// refitted as each coefficient in turn is rounded to f32). The f64 ones are Chebyshev interpolants
// or weighted least-squares fits, computed to 40 digits or more.
#include "cpu/codegen/elementary.h"

#include <llvm/IR/Module.h>

#include <array>
#include <cmath>
#include <limits>
#include <numbers>

#include "cpu/codegen/control_flow.h"
#include "cpu/codegen/double_double.h"
#include "cpu/codegen/huge_angles.h"
#include "support/function_ref.h"

namespace quickmatch::cpu {
namespace {

using std::numbers::ln2;
using std::numbers::log2e;
using std::numbers::pi;
constexpr double kInfinity = std::numeric_limits<double>::infinity();
constexpr double kNaN = std::numeric_limits<double>::quiet_NaN();

struct Format {
  int fraction_bits;
  int bias;
  double ln2_high;  // short enough that its product with any exponent is exact
  double ln2_low;

  // Adding this rounds a small number to an integer, which is left in the sum's lowest bits.
  double rounder() const { return std::ldexp(1.5, fraction_bits); }
};
constexpr Format kSingle{23, 127, 0x1.62e4p-1, 0x1.7f7d1cp-20};
constexpr Format kDouble{52, 1023, 0x1.62e42feep-1, 0x1.a39ef35793c76p-33};

bool is_double(Lanes x) { return x.bits() == 64; }
const Format& format_of(Lanes x) { return is_double(x) ? kDouble : kSingle; }

// Calls the C library once for each lane. `name` is that of the f64 function.
Lanes call_libm(const std::string& name, llvm::ArrayRef<Lanes> operands) {
  const Lanes first = operands.front();
  llvm::IRBuilder<>& builder = first.builder();
  llvm::BasicBlock* before = builder.GetInsertBlock();
  llvm::Type* element = first.type()->getScalarType();
  const llvm::SmallVector<llvm::Type*, 2> parameters(operands.size(), element);
  const llvm::FunctionCallee function = before->getModule()->getOrInsertFunction(
      is_double(first) ? name : name + "f", llvm::FunctionType::get(element, parameters, false));

  llvm::SmallVector<llvm::Value*, 2> arguments;
  for (const Lanes operand : operands) arguments.push_back(operand.value());
  const auto* vector = llvm::dyn_cast<llvm::FixedVectorType>(first.type());
  if (vector == nullptr) return first.with(builder.CreateCall(function, arguments));

  auto* loop = llvm::BasicBlock::Create(builder.getContext(), "", before->getParent());
  auto* after = llvm::BasicBlock::Create(builder.getContext(), "", before->getParent());
  builder.CreateBr(loop);
  builder.SetInsertPoint(loop);
  llvm::PHINode* lane = builder.CreatePHI(builder.getInt32Ty(), 2);
  llvm::PHINode* partial = builder.CreatePHI(first.type(), 2);
  for (llvm::Value*& argument : arguments) argument = builder.CreateExtractElement(argument, lane);
  llvm::Value* result =
      builder.CreateInsertElement(partial, builder.CreateCall(function, arguments), lane);
  const Lanes next = first.with(lane) + 1;
  lane->addIncoming(builder.getInt32(0), before);
  lane->addIncoming(next.value(), loop);
  partial->addIncoming(first.value(), before);
  partial->addIncoming(result, loop);
  builder.CreateCondBr((next < vector->getNumElements()).value(), loop, after);
  builder.SetInsertPoint(after);
  return first.with(result);
}

// The constant term comes first.
Lanes polynomial(Lanes x, llvm::ArrayRef<double> coefficients) {
  Lanes sum = x.like(coefficients.back());
  for (const double term : llvm::reverse(coefficients.drop_back())) sum = mul_add(sum, x, term);
  return sum;
}

// x + x^3 * polynomial(x^2)
Lanes odd_series(Lanes x, llvm::ArrayRef<double> coefficients) {
  const Lanes square = x * x;
  return mul_add(square * x, polynomial(square, coefficients), x);
}

// x = n * ln 2 + rest.
struct Octaves {
  Lanes count;  // an integer whose low bits are n + the offset that was asked for
  Lanes rest;
};

Octaves split_octaves(Lanes x, int offset) {
  const Format& format = format_of(x);
  const Lanes shifted = mul_add(x, log2e, format.rounder() + offset);
  const Lanes n = shifted - (format.rounder() + offset);
  return {shifted.as_integer(), mul_add(n, -format.ln2_low, mul_add(n, -format.ln2_high, x))};
}

Lanes with_biased_exponent(Lanes exponent) {
  return (exponent << format_of(exponent).fraction_bits).as_float();
}

// (exp(r) - 1 - r) / r^2, for |r| <= ln 2 / 2.
Lanes exp_tail(Lanes r) {
  static constexpr double kShort[] = {0.49999997, 0.166665465, 0.0416674353, 0.00836627185,
                                      0.00138706958};
  static constexpr double kLong[] = {0.5000000000000001,     0.16666666666666669,
                                     0.041666666666623824,   0.008333333333330039,
                                     0.0013888888917367081,  0.00019841269863171557,
                                     2.4801521057868204e-05, 2.7557268276905696e-06,
                                     2.7620201591031547e-07, 2.5100472505694996e-08};
  return is_double(r) ? polynomial(r, kLong) : polynomial(r, kShort);
}

Lanes small_expm1(Lanes r) { return mul_add(r * r, exp_tail(r), r); }

// exp(x), given the function that finds exp(rest) for x = n * ln 2 + rest.
Lanes exp_by(Lanes x, FunctionRef<Lanes(Lanes bounded, const Octaves&)> fraction_of) {
  // 2^n is applied in two halves, so that results overflow and become denormal as they should. At
  // the lower bound both halves are exactly zero, so masked logits never touch a denormal.
  const Format& format = format_of(x);
  const Lanes bounded = at_most(at_least(x, -2 * format.bias * ln2), (format.bias + 2) * ln2);
  const Octaves octaves = split_octaves(bounded, 2 * format.bias);
  const Lanes fraction = fraction_of(bounded, octaves);
  const Lanes half = octaves.count.shifted_right_with_zeros(1);
  return fraction * with_biased_exponent(half) * with_biased_exponent(octaves.count - half);
}

// Only its last addition rounds by much, so a result that f64 can hold comes out exact.
Lanes precise_exp(DoubleDouble x) {
  return exp_by(x.high, [&](Lanes bounded, const Octaves& octaves) {
    const Lanes n = octaves.count.as_float() - (kDouble.rounder() + 2 * kDouble.bias);
    const Lanes low = where(bounded.equals(x.high), x.low, n.like(0));
    const auto [rest, lost] = DoubleDouble::sum(mul_add(n, -kDouble.ln2_high, bounded),
                                                mul_add(n, -kDouble.ln2_low, low));
    const DoubleDouble line = DoubleDouble::sum(rest.like(1), rest);
    return line.high + mul_add(rest * rest, exp_tail(rest), mul_add(lost, line.high, line.low));
  });
}

// log(1 + f), for 1 + f between the square roots of 1/2 and 2.
Lanes small_log1p(Lanes f) {
  if (!is_double(f)) {
    const Lanes tail = polynomial(f, {-0.499999911, 0.333339483, -0.250017852, 0.199621573,
                                      -0.165700302, 0.149167627, -0.143098682, 0.0874053761});
    return mul_add(f * f, tail, f);
  }
  // 2 atanh(s), whose leading term 2s is f - sf.
  const Lanes s = f / (f + 2);
  const Lanes square = s * s;
  const Lanes tail = polynomial(
      square, {0.666666666666667, 0.3999999999989945, 0.28571428626001427, 0.22222211130560726,
               0.18182889433757515, 0.15331711346672997, 0.14616576421644387});
  return mul_add(s, mul_add(square, tail, -f), f);
}

// A small integer as a float of the same size. Few processors convert vectors of i64.
Lanes small_integer_to_float(Lanes n) {
  if (!is_double(n)) return n.to_float(32);
  return (n + std::bit_cast<int64_t>(kDouble.rounder())).as_float() - kDouble.rounder();
}

// x = 2^n * (1 + f), with 1 + f between the square roots of 1/2 and 2.
struct Binade {
  Lanes n;
  Lanes f;
};

Binade split_normal(Lanes x) {
  const Format& format = format_of(x);
  const Lanes one = x.like(1).as_integer();
  const Lanes lowest = x.like(std::numbers::sqrt2 / 2).as_integer();
  const Lanes moved = x.as_integer() + (one - lowest);
  const Lanes fraction = (moved & ((int64_t{1} << format.fraction_bits) - 1)) + lowest;
  return {
      small_integer_to_float(moved.shifted_right_with_zeros(format.fraction_bits) - format.bias),
      fraction.as_float() - 1};
}

Binade split_positive(Lanes x) {
  const Format& format = format_of(x);
  const Lanes denormal = x < std::ldexp(1.0, 1 - format.bias);
  const auto [n, f] = split_normal(where(denormal, x * std::ldexp(1.0, format.fraction_bits), x));
  return {n - where(denormal, format.fraction_bits, x.like(0)), f};
}

// log(x) + correction
Lanes log_of(const Binade& x, std::optional<Lanes> correction = std::nullopt) {
  const Format& format = format_of(x.f);
  Lanes rest = small_log1p(x.f);
  if (correction) rest = rest + *correction;
  return mul_add(x.n, format.ln2_high, mul_add(x.n, format.ln2_low, rest));
}

// To 64 bits, by the series 2 atanh(s) = 2s + 2s^3 / 3 + 2s^5 / 5 + ...
DoubleDouble precise_log(const Binade& x) {
  constexpr double kTwoThirdsLow = 0x1p-53 / 3;
  const DoubleDouble s = x.f / DoubleDouble::sum(x.f.like(2), x.f);
  const DoubleDouble square = s * s;
  const Lanes tail =
      polynomial(square.high, {2.0 / 5, 2.0 / 7, 2.0 / 9, 2.0 / 11, 2.0 / 13, 2.0 / 15, 2.0 / 17,
                               2.0 / 19, 2.0 / 21, 2.0 / 23, 2.0 / 25});
  const DoubleDouble factor =
      DoubleDouble{tail.like(2.0 / 3), tail.like(kTwoThirdsLow)} + square * tail;
  const DoubleDouble series = DoubleDouble{s.high * 2, s.low * 2} + square * s * factor;
  const DoubleDouble total = DoubleDouble{x.n * kDouble.ln2_high, x.n * kDouble.ln2_low} + series;
  return DoubleDouble::sum(total.high, total.low);
}

// `result` where x is positive and finite, and elsewhere what log(x) must be.
Lanes with_log_limits(Lanes x, Lanes result) {
  const Lanes limit = where(x.equals(0), -kInfinity, where(x < 0, kNaN, x));
  return where((x > 0) & (x < kInfinity), result, limit);
}

// x - turns * pi, where `turns` is a multiple of 1/2. The products must be exact, which takes
// either a fused multiply-add or more bits.
Lanes subtract_turns(Lanes x, Lanes turns) {
  static constexpr std::array kShortPi = {0x1.921fb6p+1, -0x1.777a5cp-24, -0x1.ee59dap-49};
  static constexpr std::array kLongPi = {pi, 0x1.1a62633145c07p-53, -0x1.f1976b7ed8fbcp-109};
  const unsigned bits = x.has_fma() ? x.bits() : 64;
  const Lanes wide_turns = turns.resized(bits);
  Lanes rest = x.resized(bits);
  for (const double part : is_double(x) ? kLongPi : kShortPi)
    rest = mul_add(wide_turns, -part, rest);
  return rest.resized(x.bits());
}

// For |r| <= pi / 2, negated where the integer in `rounded` is odd.
Lanes alternating_sine(Lanes r, Lanes rounded) {
  static constexpr double kShort[] = {-0.166666582, 0.00833303016, -0.000198068417, 2.59946614e-06};
  static constexpr double kLong[] = {-0.16666666666666666,    0.008333333333333207,
                                     -0.00019841269841212498, 2.755731921157644e-06,
                                     -2.5052106905378293e-08, 1.6058941064484673e-10,
                                     -7.643021308149221e-13,  2.7214428063058565e-15};
  const Lanes sine = is_double(r) ? odd_series(r, kLong) : odd_series(r, kShort);
  return (sine.as_integer() ^ (rounded.as_integer() << (r.bits() - 1))).as_float();
}

Lanes times_sign_of(Lanes sign, Lanes x) {
  return (x.as_integer() ^ (sign.as_integer() & x.like(-0.0).as_integer())).as_float();
}

llvm::Value* any_lane(Lanes test) {
  return test.type()->isVectorTy() ? test.builder().CreateOrReduce(test.value()) : test.value();
}

// `result`, except in the lanes that are `hard`. The code for those runs only if there are any.
Lanes with_help(Lanes hard, FunctionRef<Lanes()> slow_path, Lanes result) {
  Carried mended = {result.value()};
  emit_if(
      result.builder(), any_lane(hard), mended,
      [&] { mended[0] = where(hard, slow_path(), result).value(); }, /*is_rare=*/true);
  return result.with(mended[0]);
}

// An angle, as a multiple of some step and what is left. The multiple is the lowest bits of
// `rounded`.
struct ReducedAngle {
  Lanes rest;
  Lanes rounded;
};

// `usual`, except in the lanes where x is a huge f64.
ReducedAngle with_huge_angles(Lanes x, AngleGrid grid, const ReducedAngle& usual) {
  if (!is_double(x)) return usual;
  llvm::IRBuilder<>& builder = x.builder();
  Carried parts = {usual.rest.value(), usual.rounded.value()};
  const auto call_library = [&] {
    llvm::BasicBlock& entry = builder.GetInsertBlock()->getParent()->getEntryBlock();
    llvm::SmallVector<llvm::Value*, 5> arguments;
    for (llvm::Value* const value : {x.value(), parts[0], parts[1]}) {
      arguments.push_back(llvm::IRBuilder<>(&entry, entry.begin()).CreateAlloca(x.type()));
      builder.CreateStore(value, arguments.back());
    }
    arguments.push_back(builder.getInt64(x.type()->getPrimitiveSizeInBits() / x.bits()));
    arguments.push_back(builder.getInt64(static_cast<uint64_t>(grid)));
    llvm::Type* const pointer = builder.getPtrTy();
    builder.CreateCall(entry.getModule()->getOrInsertFunction(
                           kReduceHugeAnglesSymbol, builder.getVoidTy(), pointer, pointer, pointer,
                           builder.getInt64Ty(), builder.getInt64Ty()),
                       arguments);
    parts = {builder.CreateLoad(x.type(), arguments[1]),
             builder.CreateLoad(x.type(), arguments[2])};
  };
  emit_if(builder, any_lane(abs(x) > kHugeAngle), parts, call_library, /*is_rare=*/true);
  return {x.with(parts[0]), x.with(parts[1])};
}

// Large f32 angles are left to `in_f64`.
Lanes with_large_angles(Lanes (*in_f64)(Lanes), Lanes x, Lanes result) {
  if (is_double(x)) return result;
  return with_help(abs(x) > 0x1p16, [&] { return in_f64(x.resized(64)).resized(32); }, result);
}

// |base|^exponent, except where one of them is 1 or 0 and the other is not finite.
Lanes positive_pow(Lanes size, Lanes exponent) {
  if (is_double(size)) {
    const auto [high, low] = precise_log(split_positive(size));
    return precise_exp(DoubleDouble{with_log_limits(size, high), low} * exponent);
  }
  // In f64 the logarithm has bits to spare, and no f32 is denormal.
  const Lanes wide = size.resized(64);
  return exp(with_log_limits(wide, log_of(split_normal(wide))) * exponent.resized(64)).resized(32);
}

// For a slope from 0 to 1.
Lanes small_arctangent(Lanes slope) {
  if (!is_double(slope)) {
    return odd_series(slope, {-0.333331525, 0.199937686, -0.142110243, 0.106658928, -0.0755199343,
                              0.0432094261, -0.0163665209, 0.00292035984});
  }
  // Past the tangent of pi / 8, the angle is measured from the diagonal.
  constexpr double kQuarterPiLow = 0x1.1a62633145c07p-55;
  const Lanes is_high = slope > std::numbers::sqrt2 - 1;
  const Lanes angle = odd_series(
      where(is_high, (slope - 1) / (slope + 1), slope),
      {-0.3333333333333333, 0.19999999999995513, -0.1428571428466518, 0.11111111015146714,
       -0.0909090457366906, 0.07692183087342026, -0.06664509989818045, 0.058581362519061465,
       -0.05085383488842831, 0.03922974453661223, -0.019174543572021332});
  return where(is_high, (angle + kQuarterPiLow) + pi / 4, angle);
}

// For |r| <= pi / 4: the tangent, or where `is_odd` the negated cotangent. Lambert's continued
// fraction, cut after the term 17, gives tan(r) = r + r^3 * p(r^2) / q(r^2).
Lanes small_tangent(Lanes r, Lanes is_odd) {
  const Lanes square = r * r;
  const Lanes ratio = is_double(r)
                          ? polynomial(square, {11486475, -810810, 12870, -44}) /
                                polynomial(square, {34459425, -16216200, 945945, -13860, 45})
                          : polynomial(square, {0.333331048, 0.133401603, 0.0532979555,
                                                0.0248358827, 0.00246811961, 0.00977127533});
  const Lanes tangent = mul_add(square * r, ratio, r);
  return where(is_odd, r.like(-1) / tangent, tangent);
}

struct Parity {
  Lanes is_whole;
  Lanes is_odd;
};

Parity parity_of(Lanes x) {
  if (is_double(x)) {
    const auto is_whole = [](Lanes y) { return y.apply(llvm::Intrinsic::trunc).equals(y); };
    const Lanes whole = is_whole(x);
    return {whole, whole & (is_whole(x * 0.5) ^ 1)};
  }
  const Lanes large = abs(x) > 0x1p24;  // and so an even integer
  const Lanes integer = where(large, 0, x).to_integer(32);
  const Lanes whole = large | integer.to_float(32).equals(x);
  return {whole, whole & ((integer << 31) < 0)};
}

}  // namespace

Lanes exp(Lanes x) {
  return exp_by(x, [](Lanes /*bounded*/, const Octaves& octaves) {
    if (is_double(octaves.rest)) return small_expm1(octaves.rest) + 1;
    return polynomial(octaves.rest,
                      {1, 0.999999702, 0.499991447, 0.166676477, 0.04189853, 0.00828983728});
  });
}

Lanes expm1(Lanes x) {
  // Half of the result is computed, because 2^n alone may overflow where the result does not.
  const Format& format = format_of(x);
  const Lanes bounded = at_most(at_least(x, -40), (format.bias + 1.25) * ln2);
  const auto [count, rest] = split_octaves(bounded, format.bias - 1);
  const Lanes scale = with_biased_exponent(count);
  const Lanes half = mul_add(small_expm1(rest), scale, scale - 0.5);
  return where(abs(x) < 0x1p-60, x, half + half);
}

Lanes tanh(Lanes x) {
  const Lanes magnitude = at_most(abs(x), 20);
  const auto [count, rest] = split_octaves(magnitude + magnitude, format_of(x).bias);
  const Lanes scale = with_biased_exponent(count);
  const Lanes grown = mul_add(small_expm1(rest), scale, scale - 1);
  return with_sign_of(x, grown / (grown + 2));
}

Lanes erf(Lanes x) {
  if (is_double(x)) {
    // -log(erfc(a)) / a - 1
    static constexpr double kDecay[] = {
        0.12837916709551256,     0.6366197723675908,      0.10277260330128589,
        -0.01912844699200042,    -0.0002091948702491694,  0.00169620780599154,
        -0.0005901331542172338,  2.590714688259224e-05,   6.441349331106841e-05,
        -2.9561954275361087e-05, 3.149108549627164e-06,   3.156890964506177e-06,
        -2.0590520964027597e-06, 5.864370491450967e-07,   -2.078201250979237e-08,
        -6.15947429913234e-08,   3.3090278284685414e-08,  -1.0349470075933092e-08,
        2.2673928960892986e-09,  -3.6057167308689874e-10, 4.113146621982127e-11,
        -3.2062077805044324e-12, 1.5333476015094243e-13,  -3.3976176510111467e-15};
    const Lanes a = at_most(abs(x), 6);
    return with_sign_of(x, expm1(-mul_add(a, polynomial(a, kDecay), a)));
  }
  // The eighth root of erfc is gentle enough for one polynomial. It is held as 1 - v / 8 and
  // raised in that form, which keeps precision near zero and settles on exactly one.
  const Lanes a = at_most(abs(x), 4);
  Lanes v = mul_add(a,
                    polynomial(a, {0.128379166, 0.557042778, 0.0167133138, -0.0527165346,
                                   -0.00148906675, 0.00410091784, -0.000710445573, 3.83412334e-05}),
                    a);
  v = mul_add(v * v, polynomial(v, {-3.0 / 16, 1.0 / 64, -1.0 / 2048}), v);  // now 1 - v / 2
  return with_sign_of(x, mul_add(v * -0.25, v, v));
}

Lanes log(Lanes x) { return with_log_limits(x, log_of(split_positive(x))); }

Lanes log1p(Lanes x) {
  const Lanes sum = x + 1;
  const Lanes lost = x - (sum - 1);
  return where(x.equals(0), x, with_log_limits(sum, log_of(split_normal(sum), lost / sum)));
}

Lanes sin(Lanes x) {
  if (is_double(x) && !x.has_fma()) return call_libm("sin", {x});
  const Lanes near = mul_add(abs(x), 1 / pi, format_of(x).rounder());
  const auto [rest, rounded] = with_huge_angles(
      x, AngleGrid::ZerosOfSine, {subtract_turns(abs(x), near - format_of(x).rounder()), near});
  return with_large_angles(sin, x, times_sign_of(x, alternating_sine(rest, rounded)));
}

Lanes cos(Lanes x) {
  if (is_double(x) && !x.has_fma()) return call_libm("cos", {x});
  const Lanes near = mul_add(x, 1 / pi, 0.5) + format_of(x).rounder();
  const auto [rest, rounded] = with_huge_angles(
      x, AngleGrid::ZerosOfCosine, {subtract_turns(x, near - format_of(x).rounder() - 0.5), near});
  return with_large_angles(cos, x, alternating_sine(rest, rounded));
}

Lanes tan(Lanes x) {
  if (is_double(x) && !x.has_fma()) return call_libm("tan", {x});
  const Lanes near = mul_add(abs(x), 2 / pi, format_of(x).rounder());
  const auto [rest, rounded] = with_huge_angles(
      x, AngleGrid::Both, {subtract_turns(abs(x), (near - format_of(x).rounder()) * 0.5), near});
  const Lanes is_odd = (rounded.as_integer() << (x.bits() - 1)) < 0;
  return with_large_angles(tan, x, times_sign_of(x, small_tangent(rest, is_odd)));
}

Lanes pow(Lanes base, Lanes exponent) {
  if (is_double(base) && !base.has_fma()) return call_libm("pow", {base, exponent});
  const Lanes size = abs(base);
  const Lanes is_one =
      exponent.equals(0) | (size.equals(1) & exponent.equals(exponent)) | base.equals(1);
  const Lanes magnitude = where(is_one, 1, positive_pow(size, exponent));
  const auto [is_whole, is_odd] = parity_of(exponent);
  const Lanes undefined = (base < 0) & (base > -kInfinity) & (is_whole ^ 1);
  return where(undefined, kNaN, where(is_odd, with_sign_of(base, magnitude), magnitude));
}

Lanes atan2(Lanes y, Lanes x) {
  const Lanes across = abs(x);
  const Lanes up = abs(y);
  const Lanes steep = up > across;
  const Lanes quotient = where(steep, across, up) / where(steep, up, across);
  // Two zeros, or two infinities, have no quotient.
  const Lanes slope = where(up.equals(across), where(up.equals(0), 0, x.like(1)), quotient);
  Lanes angle = small_arctangent(slope);
  angle = where(steep, x.like(pi / 2) - angle, angle);
  return with_sign_of(y, where(x.as_integer() < 0, x.like(pi) - angle, angle));
}

Lanes fmod(Lanes x, Lanes y) {
  const auto by_library = [&] { return call_libm("fmod", {x, y}); };
  if (is_double(x) && !x.has_fma()) return by_library();
  if (x.has_fma()) {
    // Rounding may carry the quotient up to the next integer, but no further.
    const Lanes whole = (abs(x) / abs(y)).apply(llvm::Intrinsic::trunc);
    const Lanes rest = mul_add(-whole, abs(y), abs(x));
    const Lanes size = where(abs(x) < abs(y), abs(x), where(rest < 0, rest + abs(y), rest));
    return with_help((whole > std::ldexp(1.0, format_of(x).fraction_bits)) & y.differs(0),
                     by_library, with_sign_of(x, size));
  }
  // In f64, a quotient this small has the right integer part, and its product with y is exact.
  const Lanes dividend = x.resized(64);
  const Lanes divisor = y.resized(64);
  const Lanes whole = (dividend / divisor).apply(llvm::Intrinsic::trunc);
  const Lanes rest = with_sign_of(x, mul_add(-whole, divisor, dividend).resized(32));
  return with_help((abs(x / y) > 0x1p28) | rest.is_nan(), by_library, rest);
}

Lanes divide_wide_integers(Lanes x, Lanes y, bool is_signed) {
  const int64_t lowest = is_signed ? -(int64_t{1} << 50) : 0;
  const Lanes is_large = ((x - lowest) | (y - lowest)).shifted_right_with_zeros(51).differs(0);
  const Lanes whole =
      (small_integer_to_float(x) / small_integer_to_float(y)).apply(llvm::Intrinsic::trunc);
  return with_help(
      is_large,
      [&] { return x.apply(is_signed ? llvm::Instruction::SDiv : llvm::Instruction::UDiv, y); },
      (whole + kDouble.rounder()).as_integer() - std::bit_cast<int64_t>(kDouble.rounder()));
}

}  // namespace quickmatch::cpu
