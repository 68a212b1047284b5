#include "cpu/codegen/dot_step.h"

#include <llvm/IR/Module.h>

#include "cpu/codegen/arithmetic.h"
#include "cpu/codegen/words.h"

namespace quickmatch::cpu {
namespace {

using llvm::Value;
using Form = DotInstruction::Form;

}  // namespace

// The operands are cast to whatever lanes the intrinsic declares.
Value* DotStep::call(std::string_view name, llvm::ArrayRef<Value*> operands) const {
  llvm::Module& module = *builder_.GetInsertBlock()->getModule();
  llvm::Type* result = operands[0]->getType();
  llvm::Type* term = dot_->a == DType::BF16 ? builder_.getBFloatTy()
                                            : builder_.getIntNTy(kWordBits / dot_->terms());
  // Up to LLVM 21, x86's integer instructions that accumulate take their operands as words.
  if (LLVM_VERSION_MAJOR < 22 && target_.is_x86() && dot_->form == Form::Accumulate &&
      dot_->a != DType::BF16) {
    term = builder_.getInt32Ty();
  }
  if (dot_->form == Form::MultiplyBytes && name == dot_->intrinsic) {
    result = reinterpret({builder_, target_, operands[0]}, builder_.getInt16Ty()).type();
  } else if (dot_->form == Form::MultiplyBytes) {
    term = builder_.getInt16Ty();
  }
  llvm::SmallVector<Value*, 3> arguments(operands);
  llvm::SmallVector<llvm::Type*, 3> types;
  for (size_t index = 0; index < arguments.size(); ++index) {
    if (index + 2 >= arguments.size())
      arguments[index] = reinterpret({builder_, target_, arguments[index]}, term).value();
    types.push_back(arguments[index]->getType());
  }
  return builder_.CreateCall(
      module.getOrInsertFunction(name, llvm::FunctionType::get(result, types, false)), arguments);
}

Value* DotStep::expansion(Value* sum, Value* a, Value* b) const {
  const int bits = kWordBits / dot_->terms();
  const auto term = [&](Value* words, int index, DType dtype) {
    const Lanes x = extract_fields({builder_, target_, words},
                                   {index, bits, is_integer(dtype) && is_signed(dtype)}, kWordBits);
    if (is_integer(dtype)) return x;
    return x.with(emit_pointwise(builder_, target_, Op::Convert, dtype, DType::F32,
                                 {x.resized(bits).value()}));
  };
  Lanes total(builder_, target_, sum);
  for (int index = dot_->terms(); index-- > 0;) {
    const Lanes x = term(a, index, dot_->a);
    const Lanes y = term(b, index, dot_->b);
    total = total.is_float() ? mul_add(x, y, total) : total + x * y;
  }
  return total.value();
}

Value* DotStep::add(Value* sum, Value* a, Value* b) const {
  if (dot_.is_emulated) return expansion(sum, a, b);
  if (dot_->form == Form::Accumulate) return call(dot_->intrinsic, {sum, a, b});
  Value* products = call(dot_->intrinsic, {a, b});
  Value* total = builder_.CreateAdd(builder_.CreateBitCast(sum, products->getType()), products);
  return builder_.CreateBitCast(total, sum->getType());
}

Value* DotStep::finish(Value* sum) const {
  if (dot_.is_emulated || dot_->form != Form::MultiplyBytes) return sum;
  const auto pairs = std::ranges::find_if(dot_instructions(), [&](const DotInstruction& row) {
    return row.form == Form::Multiply && row.feature == dot_->feature;
  });
  return call(pairs->intrinsic, {sum, llvm::ConstantInt::get(sum->getType(), 0x00010001)});
}

// Picks the same lanes from each group of four. 4 to 7 are those of `second`.
Value* DotStep::shuffle(Value* first, Value* second, std::array<int, 4> picks) const {
  const auto lanes =
      static_cast<int>(llvm::cast<llvm::FixedVectorType>(first->getType())->getNumElements());
  llvm::SmallVector<int, 16> mask;
  for (int group = 0; group < lanes; group += 4) {
    for (const int pick : picks) mask.push_back(group + pick % 4 + pick / 4 * lanes);
  }
  return builder_.CreateShuffleVector(first, second, mask);
}

// The first sum holds both rows of two columns, and the second both rows of the next two.
void DotStep::add_2x2(Pair& sums, const std::array<Pair, 2>& a, const Pair& b) const {
  Value* square = llvm::PoisonValue::get(llvm::FixedVectorType::get(builder_.getInt32Ty(), 4));
  for (int lane = 0; lane < 4; ++lane)
    square = builder_.CreateInsertElement(square, a[lane % 2][lane / 2], lane);
  llvm::SmallVector<int, 16> repeated(
      llvm::cast<llvm::FixedVectorType>(b[0]->getType())->getNumElements());
  for (size_t lane = 0; lane < repeated.size(); ++lane) repeated[lane] = static_cast<int>(lane % 4);
  Value* rows = builder_.CreateShuffleVector(square, repeated);
  const Pair columns = {shuffle(b[0], b[1], {0, 4, 1, 5}), shuffle(b[0], b[1], {2, 6, 3, 7})};
  for (int half = 0; half < 2; ++half) {
    if (!dot_.is_emulated) {
      sums[half] = call(dot_->intrinsic, {sums[half], rows, columns[half]});
      continue;
    }
    for (int word = 0; word < 2; ++word) {
      sums[half] =
          expansion(sums[half], shuffle(rows, rows, {word, word, word + 2, word + 2}),
                    shuffle(columns[half], columns[half], {word, word + 2, word, word + 2}));
    }
  }
}

void DotStep::finish_2x2(Pair& sums) const {
  sums = {shuffle(sums[0], sums[1], {0, 1, 4, 5}), shuffle(sums[0], sums[1], {2, 3, 6, 7})};
}

}  // namespace quickmatch::cpu
