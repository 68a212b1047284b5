#include "cpu/codegen/shuffles.h"

#include <llvm/Analysis/VectorUtils.h>

namespace quickmatch::cpu {

using llvm::Value;

// It interleaves within 128-bit groups and then swaps whole groups, which are
// the shuffles that processors do in one step.
void transpose_square(llvm::IRBuilder<>& builder, llvm::MutableArrayRef<Value*> rows) {
  const auto size = static_cast<int>(rows.size());
  const int group =
      std::min<int>(size, 128 / static_cast<int>(rows[0]->getType()->getScalarSizeInBits()));
  llvm::SmallVector<int, 16> mask(size);
  const auto round = [&](auto source) {
    const llvm::SmallVector<Value*, 16> old(rows.begin(), rows.end());
    for (int row = 0; row < size; ++row) {
      const auto [first, second] = source(row);
      rows[row] = builder.CreateShuffleVector(old[first], old[second], mask);
    }
  };
  for (int width = 1; width < group; width *= 2) {
    round([&](int row) {
      for (int lane = 0; lane < size; ++lane) {
        mask[lane] =
            lane % 2 * size + lane / group * group + row % 2 * group / 2 + lane % group / 2;
      }
      const int first = row / group * group + row % group / 2;
      return std::pair(first, first + group / 2);
    });
  }
  for (int bit = group; bit < size; bit *= 2) {
    round([&](int row) {
      for (int lane = 0; lane < size; ++lane) {
        mask[lane] = ((lane & bit) ? size : 0) + (lane & ~bit) + (row & bit);
      }
      return std::pair(row & ~bit, row | bit);
    });
  }
}

Value* reduce_horizontally(llvm::IRBuilder<>& builder, llvm::ArrayRef<Value*> vectors,
                           llvm::function_ref<Value*(Value*, Value*)> combine) {
  llvm::SmallVector<Value*, 4> parts(vectors);
  for (size_t count = parts.size() / 2; count > 0; count /= 2) {
    for (size_t index = 0; index < count; ++index) {
      parts[index] = combine(parts[index], parts[index + count]);
    }
  }
  Value* total = parts[0];
  const auto* type = llvm::dyn_cast<llvm::FixedVectorType>(total->getType());
  if (type == nullptr) return total;
  for (unsigned count = type->getNumElements() / 2; count > 1; count /= 2) {
    Value* low = builder.CreateShuffleVector(total, llvm::createSequentialMask(0, count, 0));
    Value* high = builder.CreateShuffleVector(total, llvm::createSequentialMask(count, count, 0));
    total = combine(low, high);
  }
  Value* first = builder.CreateExtractElement(total, uint64_t{0});
  return combine(first, builder.CreateExtractElement(total, 1));
}

}  // namespace quickmatch::cpu
