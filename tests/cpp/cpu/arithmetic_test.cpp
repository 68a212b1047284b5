#include "cpu/codegen/arithmetic.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <bit>
#include <cmath>
#include <numbers>
#include <random>

#include "cpu/jit/jit.h"
#include "support/errors.h"

namespace quickmatch::cpu {
namespace {

constexpr int64_t kWidest = 16;
constexpr float kInf = std::numeric_limits<float>::infinity();
constexpr float kNaN = std::numeric_limits<float>::quiet_NaN();

// The host, and on x86 also the oldest processor, which has neither FMA nor F16C.
std::vector<Target> runnable_targets() {
  if (!Target::host().is_x86()) return {Target::host()};
  return {Target::host(), Target::named("sse2")};
}

// A kernel that applies `op` to one vector. Its arguments are the result's and operands' addresses.
CodeRequest one_vector(const Target& target, Op op, DType from, DType to, int width) {
  const auto emit = [=](llvm::Function& function) {
    llvm::IRBuilder<> builder(llvm::BasicBlock::Create(function.getContext(), "", &function));
    const auto lanes_of = [&](llvm::Type* element) {
      return width == 1 ? element : llvm::FixedVectorType::get(element, width);
    };
    const auto address = [&](int index) {
      return builder.CreateLoad(
          builder.getPtrTy(),
          builder.CreateConstGEP1_32(builder.getPtrTy(), function.getArg(0), index));
    };
    std::vector<llvm::Value*> operands;
    for (int index = 1; index <= info(op).operands; ++index) {
      operands.push_back(builder.CreateAlignedLoad(
          lanes_of(register_type(builder.getContext(), from)), address(index), llvm::Align(1)));
    }
    llvm::Value* result = emit_pointwise(builder, target, op, from, to, operands);
    if (to == DType::Bool) result = builder.CreateZExt(result, lanes_of(builder.getInt8Ty()));
    builder.CreateAlignedStore(result, address(0), llvm::Align(1));
    builder.CreateRetVoid();
  };
  return {join_text(info(op).name, from, to, width), emit};
}

// Runs on each width, and expects the same bits from all, or NaN from all.
template <typename Out, typename In>
std::vector<Out> evaluate(const Target& target, Op op, DType from, DType to, std::vector<In> a,
                          std::vector<In> b = {}) {
  static std::map<std::string, Jit> jits;
  Jit& jit = jits.try_emplace(target.cpu, target, CacheOptions{.directory = ""}).first->second;
  const size_t count = a.size();
  a.resize(count + kWidest);
  b.resize(count + kWidest);
  std::vector<Out> scalar;
  for (const int width : {1, 4, 8, 16}) {
    const MachineCodeRef code = jit.load({{one_vector(target, op, from, to, width)}}, 1).front();
    std::vector<Out> result(count + kWidest);
    for (size_t at = 0; at < count; at += width) {
      const int64_t arguments[] = {std::bit_cast<int64_t>(&result[at]),
                                   std::bit_cast<int64_t>(&a[at]), std::bit_cast<int64_t>(&b[at])};
      code->run(arguments);
    }
    result.resize(count);
    if (width == 1) scalar = result;
    EXPECT_TRUE(std::ranges::equal(result, scalar,
                                   [](Out x, Out y) {
                                     return (x == y && std::signbit(x) == std::signbit(y)) ||
                                            (std::isnan(x) && std::isnan(y));
                                   }))
        << info(op).name << " on " << from << " differs at width " << width;
  }
  return scalar;
}

template <typename T>
std::vector<T> special_values() {
  using Limits = std::numeric_limits<T>;
  std::vector<T> values = {0,
                           0.5,
                           1,
                           2,
                           2.5,
                           3,
                           88.7,
                           88.8,
                           100,
                           709.7,
                           740,
                           1e9,
                           0x1p24 - 1,
                           Limits::denorm_min(),
                           Limits::min(),
                           Limits::max(),
                           Limits::infinity(),
                           Limits::quiet_NaN()};
  for (const T value : std::vector(values)) values.push_back(-value);
  return values;
}

// Every pair of special values, then random bit patterns and random numbers of ordinary sizes.
template <typename T>
std::pair<std::vector<T>, std::vector<T>> float_operands() {
  std::vector<T> a;
  std::vector<T> b;
  for (const T x : special_values<T>()) {
    for (const T y : special_values<T>()) {
      a.push_back(x);
      b.push_back(y);
    }
  }
  std::mt19937_64 random(0);
  using Bits = std::conditional_t<sizeof(T) == 4, uint32_t, uint64_t>;
  for (int index = 0; index < 40000; ++index) {
    for (std::vector<T>* values : {&a, &b}) {
      const double range = std::array{1, 5, 110, 70000}[index % 4];
      const T any = std::bit_cast<T>(static_cast<Bits>(random()));
      values->push_back(index % 5 != 0    ? std::uniform_real_distribution(-range, range)(random)
                        : std::isnan(any) ? 0
                                          : any);
    }
  }
  return {a, b};
}

template <typename T>
double ulps_apart(T actual, long double exact) {
  const T nearest = static_cast<T>(exact);
  if (std::isnan(nearest) || std::isnan(actual)) {
    return std::isnan(nearest) == std::isnan(actual) ? 0 : kInf;
  }
  if (std::signbit(actual) != std::signbit(nearest)) return kInf;
  if (std::isinf(nearest) || exact == 0) return actual == nearest ? 0 : kInf;
  const T size = std::abs(nearest);
  const T ulp = size == std::numeric_limits<T>::max() ? size - std::nextafter(size, T{0})
                                                      : std::nextafter(size, T{kInf}) - size;
  return static_cast<double>(std::abs(actual - exact) / ulp);
}

struct FloatFunction {
  Op op;
  long double (*exact)(long double, long double);
  double ulps;
};

const FloatFunction kFloatFunctions[] = {
    {Op::Exp, [](auto x, auto) { return std::exp(x); }, 2.5},
    {Op::Expm1, [](auto x, auto) { return std::expm1(x); }, 2.5},
    {Op::Log, [](auto x, auto) { return std::log(x); }, 2},
    {Op::Log1p, [](auto x, auto) { return std::log1p(x); }, 2},
    {Op::Tanh, [](auto x, auto) { return std::tanh(x); }, 2.5},
    {Op::Erf, [](auto x, auto) { return std::erf(x); }, 2.5},
    {Op::Sin, [](auto x, auto) { return std::sin(x); }, 2.5},
    {Op::Cos, [](auto x, auto) { return std::cos(x); }, 2.5},
    {Op::Tan, [](auto x, auto) { return std::tan(x); }, 3.5},
    {Op::Pow, [](auto x, auto y) { return std::pow(x, y); }, 1},
    {Op::Atan2, [](auto y, auto x) { return std::atan2(y, x); }, 2.5},
    {Op::Sqrt, [](auto x, auto) { return std::sqrt(x); }, 0.5},
    {Op::Rem, [](auto x, auto y) { return std::fmod(x, y); }, 0},
    {Op::Floor, [](auto x, auto) { return std::floor(x); }, 0},
    {Op::Ceil, [](auto x, auto) { return std::ceil(x); }, 0},
    {Op::Round, [](auto x, auto) { return std::nearbyint(x); }, 0},
    {Op::Trunc, [](auto x, auto) { return std::trunc(x); }, 0},
};

template <typename T>
void expect_accurate(DType dtype) {
  const auto [a, b] = float_operands<T>();
  for (const Target& target : runnable_targets()) {
    for (const auto& [op, exact, ulps] : kFloatFunctions) {
      const std::vector<T> result = evaluate<T>(target, op, dtype, dtype, a, b);
      std::pair<double, size_t> worst;
      for (size_t at = 0; at < a.size(); ++at) {
        worst = std::max(worst, {ulps_apart(result[at], exact(a[at], b[at])), at});
      }
      EXPECT_LE(worst.first, ulps) << info(op).name << "(" << a[worst.second] << ", "
                                   << b[worst.second] << ") on " << target.cpu;
    }
  }
}

TEST(Arithmetic, F32FunctionsAgreeWithLibm) { expect_accurate<float>(DType::F32); }
TEST(Arithmetic, F64FunctionsAgreeWithLibm) { expect_accurate<double>(DType::F64); }

TEST(Arithmetic, F64AnglesOfEverySizeAreReducedAccurately) {
  std::mt19937_64 random(0);
  std::vector<double> angles = {0x1.6ac5b262ca1ffp+849};  // the nearest to a multiple of pi / 2
  for (int index = 0; index < 60000; ++index) {
    const int exponent = 20 + index % (index % 2 == 0 ? 40 : 1001);
    const double size = std::ldexp(std::uniform_real_distribution(-2.0, 2.0)(random), exponent);
    const long double near_a_zero = std::round(size) * std::numbers::pi_v<long double> / 2;
    angles.push_back(index % 3 == 0 ? static_cast<double>(near_a_zero) : size);
  }
  for (const auto& [op, exact, ulps] : kFloatFunctions) {
    if (op != Op::Sin && op != Op::Cos && op != Op::Tan) continue;
    const auto results =
        evaluate<double, double>(Target::host(), op, DType::F64, DType::F64, angles);
    std::pair<double, double> worst;
    for (size_t at = 0; at < angles.size(); ++at)
      worst = std::max(worst, {ulps_apart(results[at], exact(angles[at], 0)), angles[at]});
    EXPECT_LE(worst.first, ulps) << info(op).name << "(" << worst.second << ")";
  }
}

TEST(Arithmetic, ErfAndTanhSaturateAtExactlyOne) {
  for (const Target& target : runnable_targets()) {
    for (const Op op : {Op::Erf, Op::Tanh}) {
      EXPECT_THAT((evaluate<float, float>(target, op, DType::F32, DType::F32, {10, -1e9, kInf})),
                  testing::ElementsAre(1, -1, 1));
      EXPECT_THAT((evaluate<double, double>(target, op, DType::F64, DType::F64, {20, -1e9, kInf})),
                  testing::ElementsAre(1, -1, 1));
    }
  }
}

TEST(Arithmetic, F64PowersThatCanBeExactAre) {
  std::vector<double> bases;
  std::vector<double> exponents;
  std::vector<double> powers;
  for (int base = -300; base <= 300; ++base) {
    int64_t power = 1;
    for (int exponent = 0; exponent < 60 && std::abs(power) < int64_t{1} << 53; ++exponent) {
      bases.push_back(base);
      exponents.push_back(exponent);
      powers.push_back(static_cast<double>(power));
      power *= base;
    }
  }
  EXPECT_EQ(evaluate<double>(Target::host(), Op::Pow, DType::F64, DType::F64, bases, exponents),
            powers);
}

// An error in the logarithm counts most where the power is near the ends of the range.
TEST(Arithmetic, F64PowersAreAccurateForLargeExponents) {
  std::mt19937_64 random(0);
  std::vector<double> bases;
  std::vector<double> exponents;
  for (int index = 0; index < 100000; ++index) {
    bases.push_back(std::uniform_real_distribution(0.6, 1.5)(random));
    exponents.push_back(std::uniform_real_distribution(-745.0, 709.0)(random) /
                        std::log(bases.back()));
  }
  const auto powers =
      evaluate<double>(Target::host(), Op::Pow, DType::F64, DType::F64, bases, exponents);
  double worst = 0;
  for (size_t at = 0; at < bases.size(); ++at)
    worst = std::max(worst, ulps_apart(powers[at], powl(bases[at], exponents[at])));
  EXPECT_LE(worst, 1);
}

TEST(Arithmetic, MinAndMaxPropagateNaN) {
  const std::vector<float> a = {1, 2, kNaN, 1, -kInf};
  const std::vector<float> b = {2, 1, 1, kNaN, kInf};
  using testing::ElementsAre;
  using testing::IsNan;
  EXPECT_THAT(evaluate<float>(Target::host(), Op::Min, DType::F32, DType::F32, a, b),
              ElementsAre(1, 1, IsNan(), IsNan(), -kInf));
  EXPECT_THAT(evaluate<float>(Target::host(), Op::Max, DType::F32, DType::F32, a, b),
              ElementsAre(2, 2, IsNan(), IsNan(), kInf));
}

template <typename T>
void expect_integer_rules(DType dtype) {
  using Limits = std::numeric_limits<T>;
  constexpr int kBits = 8 * sizeof(T);
  const T values[] = {0, 1, 3, 7, kBits, 100, T(-1), T(-7), Limits::min(), Limits::max()};
  std::vector<T> a;
  std::vector<T> b;
  for (const T x : values) {
    for (const T y : values) {
      a.push_back(x);
      b.push_back(y);
    }
  }
  const auto run = [&](Op op) { return evaluate<T>(Target::host(), op, dtype, dtype, a, b); };
  const auto quotient = run(Op::Div), rest = run(Op::Rem), left = run(Op::Shl);
  const auto right = run(Op::Shr), least = run(Op::Min);
  const auto less = evaluate<uint8_t>(Target::host(), Op::Lt, dtype, DType::Bool, a, b);
  for (size_t at = 0; at < a.size(); ++at) {
    SCOPED_TRACE(join_text(dtype, " ", +a[at], " ", +b[at]));
    const __int128 x = a[at];
    const __int128 y = b[at];
    const int count = y >= 0 && y < kBits ? static_cast<int>(y) : kBits;
    if (y != 0) {
      EXPECT_EQ(quotient[at], static_cast<T>(x / y));
      EXPECT_EQ(rest[at], static_cast<T>(x % y));
    }
    EXPECT_EQ(left[at], static_cast<T>(x << count));
    EXPECT_EQ(right[at], static_cast<T>(x >> count));
    EXPECT_EQ(least[at], std::min(a[at], b[at]));
    EXPECT_EQ(less[at], x < y);
  }
}

TEST(Arithmetic, IntegersWrapAndNeverTrap) {
  expect_integer_rules<uint8_t>(DType::U8);
  expect_integer_rules<int16_t>(DType::I16);
  expect_integer_rules<int32_t>(DType::I32);
  expect_integer_rules<uint32_t>(DType::U32);
  expect_integer_rules<int64_t>(DType::I64);
}

TEST(Arithmetic, FloatsTruncateAndWrapIntoNarrowIntegers) {
  const std::vector<float> x = {0.9F, -1.5F, 255.9F, 300};
  EXPECT_THAT(evaluate<uint8_t>(Target::host(), Op::Convert, DType::F32, DType::U8, x),
              testing::ElementsAre(0, 255, 255, 44));
  EXPECT_THAT((evaluate<uint8_t, float>(Target::host(), Op::Convert, DType::F32, DType::Bool,
                                        {-0.0F, 0.1F, kNaN})),
              testing::ElementsAre(0, 1, 1));
}

// Walks through every finite positive half, and the ties and near-ties between neighbours.
void expect_half_conversions(DType half, int fraction_bits, int bias, uint16_t infinity) {
  const auto value_of = [&](int bits) {
    const int exponent = bits >> fraction_bits;
    const int fraction = bits - ((std::max(exponent, 1) - 1) << fraction_bits);
    return std::ldexp(fraction, std::max(exponent, 1) - bias - fraction_bits);
  };
  std::vector<uint16_t> patterns = {infinity};
  std::vector<float> values = {kInf};
  std::vector<float> between = {kInf, std::numeric_limits<float>::max()};
  std::vector<uint16_t> rounded = {infinity, infinity};
  for (uint16_t bits = 0; bits < infinity; ++bits) {
    const uint16_t next = bits + 1;
    const auto tie = static_cast<float>((value_of(bits) + value_of(next)) / 2);
    patterns.push_back(bits | 0x8000);
    values.push_back(static_cast<float>(-value_of(bits)));
    between.insert(between.end(), {std::nextafter(tie, 0.0F), tie, -std::nextafter(tie, kInf)});
    rounded.insert(rounded.end(),
                   {bits, static_cast<uint16_t>(next & ~1), static_cast<uint16_t>(next | 0x8000)});
  }
  for (const Target& target : runnable_targets()) {
    EXPECT_EQ(evaluate<float>(target, Op::Convert, half, DType::F32, patterns), values);
    EXPECT_EQ(evaluate<uint16_t>(target, Op::Convert, DType::F32, half, between), rounded);
    const auto nan = evaluate<uint16_t, float>(target, Op::Convert, DType::F32, half, {kNaN});
    EXPECT_TRUE(std::isnan(evaluate<float>(target, Op::Convert, half, DType::F32, nan)[0]));
  }
}

TEST(Arithmetic, F16RoundsToNearestEven) { expect_half_conversions(DType::F16, 10, 15, 0x7c00); }
TEST(Arithmetic, BF16RoundsToNearestEven) { expect_half_conversions(DType::BF16, 7, 127, 0x7f80); }

TEST(Arithmetic, RandomBitsMatchThreefrysKnownAnswers) {
  EXPECT_THAT((evaluate<uint32_t, int64_t>(Target::host(), Op::RandomBits, DType::I64, DType::U32,
                                           {0, -1}, {0, -1})),
              testing::ElementsAre(0x9d1c5ec6, 0xfd36d048));
}

TEST(Arithmetic, HotFunctionsUseWholeVectorsAndNoCallsOnEveryTarget) {
  for (const auto& [name, mark] : {std::pair{"avx2", "ymm"}, {"avx512", "zmm"}, {"neon", ".4s"}}) {
    const Target target = Target::named(name);
    for (const Op op : {Op::Exp, Op::Log, Op::Tanh, Op::Erf, Op::Max}) {
      const std::string text =
          assembly(target, one_vector(target, op, DType::F32, DType::F32, target.vector_bytes / 4));
      EXPECT_THAT(text, testing::HasSubstr(mark));
      EXPECT_THAT(text, testing::Not(testing::ContainsRegex("\t(callq|bl)\t")));
    }
  }
}

}  // namespace
}  // namespace quickmatch::cpu
