#include "cpu/codegen/arithmetic.h"

#include <llvm/Analysis/VectorUtils.h>
#include <llvm/IR/IntrinsicsX86.h>
#include "cpu/codegen/control_flow.h"
#include "cpu/codegen/elementary.h"
#include "cpu/codegen/lanes.h"
#include "support/errors.h"

namespace quickmatch::cpu {
namespace {

using Do = llvm::Instruction;
using Is = llvm::CmpInst;
namespace intrinsic = llvm::Intrinsic;

bool converts_f16(const Target& target) { return !target.is_x86() || target.has("f16c"); }

Lanes bf16_to_f32(Lanes x) { return (x.resized(32) << 16).as_float(); }

// The result is left in the high half, where widening it again takes only a mask.
Lanes f32_to_bf16(Lanes x) {
  const Lanes bits = x.as_integer();
  const Lanes rounded = bits + (bits.shifted_right_with_zeros(16) & 1) + 0x7fff;
  return where(x.is_nan(), 0x7fc00000, rounded).shifted_right_with_zeros(16).resized(16);
}

constexpr int kF16Rebias = (127 - 15) << 23;

Lanes f16_to_f32(Lanes x) {
  if (converts_f16(x.target())) return x.as_float().resized(32);
  const Lanes bits = x.resized(32);
  const Lanes size = bits & 0x7fff;
  const Lanes normal = (size << 13) + where(size < 0x7c00, kF16Rebias, size.like(2 * kF16Rebias));
  const Lanes denormal = (size.to_float(32) * 0x1p-24).as_integer();
  return (where(size < 0x400, denormal, normal) | ((bits ^ size) << 16)).as_float();
}

Lanes f32_to_f16(Lanes x) {
  if (converts_f16(x.target())) return x.resized(16).as_integer();
  const Lanes size = at_most(abs(x), 0x1p16);  // which rounds to infinity
  const Lanes bits = size.as_integer();
  const Lanes normal = (bits + (((bits >> 13) & 1) + (0xfff - kF16Rebias))) >> 13;
  // The last place of 0.5 is worth as much as that of a denormal half, so the sum does the
  // rounding.
  const Lanes denormal = (size + 0.5).as_integer() - x.like(0.5).as_integer();
  const Lanes unsigned_half = where(x.is_nan(), 0x7e00, where(size < 0x1p-14, denormal, normal));
  return (unsigned_half | ((x.as_integer() >> 16) & 0x8000)).resized(16);
}

Lanes float_to_integer(Lanes x, DType to) {
  const auto bits = static_cast<unsigned>(8 * size_of(to));
  if (to == DType::U64) {
    const Lanes high = (x - 0x1p63).to_integer(64) ^ std::numeric_limits<int64_t>::min();
    return where(x < 0x1p63, x.to_integer(64), high);
  }
  // Narrow types wrap around from a wider one. PyTorch takes u8 through i64, but an f32 too large
  // for i32 has a low byte of zero either way.
  const bool through_i64 = bits == 64 || to == DType::U32 || (to == DType::U8 && x.bits() == 64);
  return x.to_integer(through_i64 ? 64 : 32).resized(bits);
}

// Truncates, and sets the last bit if anything was lost. Rounding that to a half type then gives
// what rounding `x` itself would.
Lanes f64_to_odd_f32(Lanes x) {
  const Lanes nearest = x.resized(32);
  const Lanes back = nearest.resized(64);
  const Lanes truncated = nearest.as_integer() - (abs(back) > abs(x)).resized(32);
  return (truncated | back.differs(x).resized(32)).as_float();
}

Lanes convert(Lanes x, DType from, DType to) {
  if (from == to) return x;
  if (from == DType::BF16) return convert(bf16_to_f32(x), DType::F32, to);
  if (from == DType::F16) return convert(f16_to_f32(x), DType::F32, to);
  if (from == DType::F64 && is_half(to)) return convert(f64_to_odd_f32(x), DType::F32, to);
  if (to == DType::BF16) return f32_to_bf16(convert(x, from, DType::F32));
  if (to == DType::F16) return f32_to_f16(convert(x, from, DType::F32));
  if (to == DType::Bool) return x.differs(0);
  const auto bits = static_cast<unsigned>(8 * size_of(to));
  if (is_float(from) == is_float(to)) return x.resized(bits, is_signed(from));
  if (is_float(from)) return float_to_integer(x, to);
  if (from == DType::Bool) return where(x, 1, x.with(llvm::ConstantFP::get(x.float_type(bits), 0)));
  return x.to_float(bits, is_signed(from));
}

Lanes bitcast(Lanes x, DType to) {
  // A byte that is viewed as a bool is true unless it is zero.
  if (to == DType::Bool) return x.differs(0);
  if (x.bits() == 1) return x.resized(8);
  return is_float(to) && !is_half(to) ? x.as_float() : x.as_integer();
}

Lanes extremum(Op op, DType dtype, Lanes a, Lanes b) {
  const bool least = op == Op::Min;
  if (dtype == DType::Bool) return least ? a & b : a | b;
  if (!is_float(dtype)) {
    return is_signed(dtype) ? a.apply(least ? intrinsic::smin : intrinsic::smax, b)
                            : a.apply(least ? intrinsic::umin : intrinsic::umax, b);
  }
  // One instruction keeps a NaN in `a`. Only a NaN in `b` costs more, and a constant shows it has
  // none.
  if (a.is_constant()) std::swap(a, b);
  const Lanes result = least ? at_most(a, b) : at_least(a, b);
  if (!a.target().is_x86()) return result;
  const Lanes lost = b.is_nan();
  if (lost.is_constant() && llvm::cast<llvm::Constant>(lost.value())->isNullValue()) return result;
  // All ones is a NaN, and an `or` is cheaper than a blend.
  return (result.as_integer() | lost.resized(a.bits(), true)).as_float();
}

Lanes divide_integers(Op op, bool is_signed, Lanes a, Lanes b) {
  // Zero would trap, and so would MIN / -1.
  const Lanes negates = is_signed ? b.equals(-1) : b.equals(0).like(0);
  const Lanes divisor = where(b.equals(0) | negates, 1, b);
  const auto quotient = [&] {
    // No processor divides vectors of integers, but a float with enough bits does so exactly.
    if (!a.type()->isVectorTy() || b.is_constant() || (a.bits() == 32 && !is_signed))
      return a.apply(is_signed ? Do::SDiv : Do::UDiv, divisor);
    if (a.bits() == 64) return divide_wide_integers(a, divisor, is_signed);
    const unsigned bits = a.bits() == 32 ? 64 : 32;
    const Lanes exact = a.to_float(bits, is_signed) / divisor.to_float(bits, is_signed);
    return exact.to_integer(32).resized(a.bits());
  }();
  return op == Op::Rem ? a - quotient * divisor : where(negates, -a, quotient);
}

Lanes shift(Op op, bool is_signed, Lanes x, Lanes count) {
  const Lanes in_range = count.apply(Is::ICMP_ULT, x.bits());
  if (op == Op::Shr && is_signed) return x >> where(in_range, count, x.like(x.bits() - 1));
  return where(in_range, op == Op::Shl ? x << count : x.shifted_right_with_zeros(count), x.like(0));
}

// Salmon, Moraes, Dror and Shaw, "Parallel random numbers: as easy as 1, 2, 3" (2011).
Lanes threefry(Lanes key, Lanes counter) {
  constexpr int kRounds = 13;
  constexpr int kRotations[] = {13, 15, 26, 6, 17, 29, 16, 24};
  const auto low = [](Lanes x) { return x.resized(32); };
  const auto high = [](Lanes x) { return x.shifted_right_with_zeros(32).resized(32); };
  const Lanes schedule[] = {low(key), high(key), low(key) ^ high(key) ^ 0x1bd11bda};
  Lanes first = low(counter) + schedule[0];
  Lanes second = high(counter) + schedule[1];
  for (int round = 1; round < kRounds; ++round) {
    const int turn = kRotations[(round - 1) % 8];
    first = first + second;
    second = ((second << turn) | second.shifted_right_with_zeros(32 - turn)) ^ first;
    if (round % 4 == 0) {
      const int injection = round / 4;
      first = first + schedule[injection % 3];
      second = second + (schedule[(injection + 1) % 3] + injection);
    }
  }
  return first + second;  // all that the last round does to the first word
}

Lanes unary(Op op, DType dtype, Lanes x) {
  switch (op) {
    case Op::Neg:
      return -x;
    case Op::Abs:
      if (is_float(dtype)) return abs(x);
      return is_signed(dtype) ? where(x < 0, -x, x) : x;
    case Op::Sqrt:
      return x.apply(intrinsic::sqrt);
    case Op::Exp:
      return exp(x);
    case Op::Expm1:
      return expm1(x);
    case Op::Log:
      return log(x);
    case Op::Log1p:
      return log1p(x);
    case Op::Sin:
      return sin(x);
    case Op::Cos:
      return cos(x);
    case Op::Tan:
      return tan(x);
    case Op::Tanh:
      return tanh(x);
    case Op::Erf:
      return erf(x);
    case Op::Floor:
      return x.apply(intrinsic::floor);
    case Op::Ceil:
      return x.apply(intrinsic::ceil);
    case Op::Round:
      return x.apply(intrinsic::nearbyint);
    case Op::Trunc:
      return x.apply(intrinsic::trunc);
    default:
      throw InternalError(join_text(info(op).name, " is not a unary pointwise operation"));
  }
}

Lanes binary(Op op, DType dtype, Lanes a, Lanes b) {
  switch (op) {
    case Op::Add:
      return a + b;
    case Op::Sub:
      return a - b;
    case Op::Mul:
      return a * b;
    case Op::Div:
      return is_float(dtype) ? a / b : divide_integers(op, is_signed(dtype), a, b);
    case Op::Rem:
      return is_float(dtype) ? fmod(a, b) : divide_integers(op, is_signed(dtype), a, b);
    case Op::Pow:
      return pow(a, b);
    case Op::Atan2:
      return atan2(a, b);
    case Op::Min:
    case Op::Max:
      return extremum(op, dtype, a, b);
    case Op::And:
      return a & b;
    case Op::Or:
      return a | b;
    case Op::Xor:
      return a ^ b;
    case Op::Shl:
    case Op::Shr:
      return shift(op, is_signed(dtype), a, b);
    case Op::Eq:
      return a.equals(b);
    case Op::Ne:
      return a.differs(b);
    case Op::Lt:
      return is_signed(dtype) ? a < b : a.apply(Is::ICMP_ULT, b);
    case Op::Le:
      if (is_float(dtype)) return a.apply(Is::FCMP_OLE, b);
      return a.apply(is_signed(dtype) ? Is::ICMP_SLE : Is::ICMP_ULE, b);
    case Op::RandomBits:
      return threefry(a, b);
    default:
      throw InternalError(join_text(info(op).name, " is not a binary pointwise operation"));
  }
}

}  // namespace

llvm::Type* register_type(llvm::LLVMContext& context, DType dtype) {
  if (dtype == DType::F32) return llvm::Type::getFloatTy(context);
  if (dtype == DType::F64) return llvm::Type::getDoubleTy(context);
  return llvm::Type::getIntNTy(context, dtype == DType::Bool ? 1 : 8 * size_of(dtype));
}

llvm::Value* emit_packed_bf16(llvm::IRBuilder<>& builder, const Target& target,
                              llvm::Value* floats) {
  constexpr unsigned kLanes = 16;
  constexpr int kDenormal = 0x20;  // as vfpclassps spells it
  const auto* type = llvm::dyn_cast<llvm::FixedVectorType>(floats->getType());
  const auto exact = [&] { return f32_to_bf16({builder, target, floats}).value(); };
  if (!target.has("avx512bf16") || type == nullptr || type->getNumElements() % (2 * kLanes) != 0) {
    return exact();
  }
  llvm::SmallVector<llvm::Value*, 2> parts;
  llvm::Value* denormals = builder.getInt16(0);
  for (unsigned first = 0; first < type->getNumElements(); first += 2 * kLanes) {
    std::array<llvm::Value*, 2> pair{};
    for (const unsigned half : {0, 1}) {
      pair[half] = builder.CreateShuffleVector(
          floats, llvm::createSequentialMask(first + half * kLanes, kLanes, 0));
      llvm::Value* found = builder.CreateIntrinsic(intrinsic::x86_avx512_fpclass_ps_512, {},
                                                   {pair[half], builder.getInt32(kDenormal)});
      denormals = builder.CreateOr(builder.CreateBitCast(found, builder.getInt16Ty()), denormals);
    }
    parts.push_back(
        builder.CreateBitCast(builder.CreateIntrinsic(intrinsic::x86_avx512bf16_cvtne2ps2bf16_512,
                                                      {}, {pair[1], pair[0]}),
                              llvm::FixedVectorType::get(builder.getInt16Ty(), 2 * kLanes)));
  }
  // The instruction takes a denormal for zero, and eager does not.
  Carried result = {parts.size() == 1 ? parts[0] : llvm::concatenateVectors(builder, parts)};
  emit_if(builder, builder.CreateIsNotNull(denormals), result, [&] { result[0] = exact(); }, true);
  return result[0];
}

llvm::Value* emit_pointwise(llvm::IRBuilder<>& builder, const Target& target, Op op, DType from,
                            DType to, llvm::ArrayRef<llvm::Value*> operands) {
  const auto operand = [&](size_t index) { return Lanes(builder, target, operands[index]); };
  switch (op) {
    case Op::Convert:
      return convert(operand(0), from, to).value();
    case Op::Bitcast:
      return bitcast(operand(0), to).value();
    case Op::Select:
      return where(operand(0), operand(1), operand(2)).value();
    case Op::MulAdd:
      return mul_add(operand(0), operand(1), operand(2)).value();
    default:
      return operands.size() == 1 ? unary(op, from, operand(0)).value()
                                  : binary(op, from, operand(0), operand(1)).value();
  }
}

}  // namespace quickmatch::cpu
