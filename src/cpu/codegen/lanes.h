// Operator syntax for an LLVM scalar or vector, so that numerical code reads as its formulas do.
#pragma once

#include <llvm/IR/IRBuilder.h>

#include <concepts>

#include "cpu/target/target.h"

namespace quickmatch::cpu {

// Integers compare and shift as signed. A number operand takes the type of the lanes that it meets.
class Lanes {
 public:
  Lanes(llvm::IRBuilder<>& builder, const Target& target, llvm::Value* value)
      : builder_(&builder), target_(&target), value_(value) {}

  llvm::IRBuilder<>& builder() const { return *builder_; }
  const Target& target() const { return *target_; }
  llvm::Value* value() const { return value_; }
  llvm::Type* type() const { return value_->getType(); }
  unsigned bits() const { return type()->getScalarSizeInBits(); }
  bool is_float() const { return type()->isFPOrFPVectorTy(); }
  bool is_constant() const { return llvm::isa<llvm::Constant>(value_); }
  bool has_fma() const { return !target_->is_x86() || target_->has("fma"); }

  Lanes with(llvm::Value* value) const { return {*builder_, *target_, value}; }
  static Lanes like(Lanes other) { return other; }
  Lanes like(double number) const { return with(llvm::ConstantFP::get(type(), number)); }
  Lanes like(std::integral auto number) const {
    if (is_float()) return like(static_cast<double>(number));
    return with(llvm::ConstantInt::get(type(), llvm::APInt(64, number).trunc(bits())));
  }

  // Types with as many lanes as this one.
  llvm::Type* integer_type(unsigned size) const {
    return type()->getWithNewType(builder_->getIntNTy(size));
  }
  llvm::Type* float_type(unsigned size) const {
    return type()->getWithNewType(size == 64   ? builder_->getDoubleTy()
                                  : size == 32 ? builder_->getFloatTy()
                                               : builder_->getHalfTy());
  }

  // The same bits.
  Lanes as_integer() const { return with(builder_->CreateBitCast(value_, integer_type(bits()))); }
  Lanes as_float() const { return with(builder_->CreateBitCast(value_, float_type(bits()))); }
  // The same value in another size, or as near as it gets.
  Lanes resized(unsigned size, bool is_signed = false) const {
    return with(is_float() ? builder_->CreateFPCast(value_, float_type(size))
                           : builder_->CreateIntCast(value_, integer_type(size), is_signed));
  }
  Lanes to_float(unsigned size, bool is_signed = true) const {
    return with(is_signed ? builder_->CreateSIToFP(value_, float_type(size))
                          : builder_->CreateUIToFP(value_, float_type(size)));
  }
  // Truncates. Out of range, the result is whatever the processor gives.
  Lanes to_integer(unsigned size) const {
    return with(builder_->CreateFreeze(builder_->CreateFPToSI(value_, integer_type(size))));
  }

  Lanes apply(llvm::Intrinsic::ID function) const {
    return with(builder_->CreateUnaryIntrinsic(function, value_));
  }
  Lanes apply(llvm::Intrinsic::ID function, auto other) const {
    return with(builder_->CreateBinaryIntrinsic(function, value_, like(other).value_));
  }
  Lanes apply(llvm::Instruction::BinaryOps operation, auto other) const {
    return with(builder_->CreateBinOp(operation, value_, like(other).value_));
  }
  Lanes apply(llvm::CmpInst::Predicate relation, auto other) const {
    return with(builder_->CreateCmp(relation, value_, like(other).value_));
  }

  Lanes operator-() const {
    return with(is_float() ? builder_->CreateFNeg(value_) : builder_->CreateNeg(value_));
  }
  Lanes operator+(auto other) const { return apply(is_float() ? Do::FAdd : Do::Add, other); }
  Lanes operator-(auto other) const { return apply(is_float() ? Do::FSub : Do::Sub, other); }
  Lanes operator*(auto other) const { return apply(is_float() ? Do::FMul : Do::Mul, other); }
  Lanes operator/(auto other) const { return apply(Do::FDiv, other); }
  Lanes operator&(auto other) const { return apply(Do::And, other); }
  Lanes operator|(auto other) const { return apply(Do::Or, other); }
  Lanes operator^(auto other) const { return apply(Do::Xor, other); }
  Lanes operator<<(auto count) const { return apply(Do::Shl, count); }
  Lanes operator>>(auto count) const { return apply(Do::AShr, count); }
  Lanes shifted_right_with_zeros(auto count) const { return apply(Do::LShr, count); }
  Lanes operator<(auto other) const {
    return apply(is_float() ? Is::FCMP_OLT : Is::ICMP_SLT, other);
  }
  Lanes operator>(auto other) const {
    return apply(is_float() ? Is::FCMP_OGT : Is::ICMP_SGT, other);
  }
  Lanes equals(auto other) const { return apply(is_float() ? Is::FCMP_OEQ : Is::ICMP_EQ, other); }
  Lanes differs(auto other) const { return apply(is_float() ? Is::FCMP_UNE : Is::ICMP_NE, other); }
  Lanes is_nan() const { return apply(Is::FCMP_UNO, *this); }

 private:
  using Do = llvm::Instruction;
  using Is = llvm::CmpInst;

  llvm::IRBuilder<>* builder_;
  const Target* target_;
  llvm::Value* value_;
};

inline Lanes where(Lanes test, Lanes yes, Lanes no) {
  return yes.with(yes.builder().CreateSelect(test.value(), yes.value(), no.value()));
}
inline Lanes where(Lanes test, auto yes, Lanes no) { return where(test, no.like(yes), no); }

inline Lanes abs(Lanes x) { return x.apply(llvm::Intrinsic::fabs); }
inline Lanes with_sign_of(Lanes sign, Lanes x) { return x.apply(llvm::Intrinsic::copysign, sign); }

// a * b + c, rounded once if the processor can.
inline Lanes mul_add(Lanes a, auto b, auto c) {
  if (!a.has_fma()) return a * b + c;
  return a.with(a.builder().CreateIntrinsic(llvm::Intrinsic::fma, {a.type()},
                                            {a.value(), a.like(b).value(), a.like(c).value()}));
}

// These keep a NaN in x, and are one instruction each.
inline Lanes at_least(Lanes x, auto bound) {
  if (!x.target().is_x86()) return x.apply(llvm::Intrinsic::maximum, bound);
  return where(x.like(bound) > x, bound, x);
}
inline Lanes at_most(Lanes x, auto bound) {
  if (!x.target().is_x86()) return x.apply(llvm::Intrinsic::minimum, bound);
  return where(x.like(bound) < x, bound, x);
}

}  // namespace quickmatch::cpu
