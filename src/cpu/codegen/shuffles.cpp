#include "cpu/codegen/shuffles.h"

#include <llvm/Analysis/VectorUtils.h>
#include <llvm/IR/IntrinsicsX86.h>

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

// Each round halves the lanes that are left of every row, and packs two registers into one. The
// rounds within 128-bit groups come first, as those shuffles are the cheap ones.
Value* reduce_rows_horizontally(llvm::IRBuilder<>& builder, llvm::ArrayRef<Value*> rows,
                                llvm::function_ref<Value*(Value*, Value*)> combine) {
  const auto lanes =
      static_cast<int>(llvm::cast<llvm::FixedVectorType>(rows[0]->getType())->getNumElements());
  const auto interleave = [&](Value* a, Value* b, int width) {
    std::array<llvm::SmallVector<int, 16>, 2> halves;
    for (int lane = 0; lane < lanes; ++lane) {
      const int low =
          lane / 4 * 4 + lane % 4 / (2 * width) + lane % width + lane / width % 2 * lanes;
      halves[0].push_back(low);
      halves[1].push_back(low + 2);
    }
    Value* low = builder.CreateShuffleVector(a, b, halves[0]);
    return combine(low, builder.CreateShuffleVector(a, b, halves[1]));
  };
  Value* first = interleave(rows[0], rows[1], 1);
  Value* total = interleave(first, interleave(rows[2], rows.back(), 1), 2);
  for (int count = lanes / 2; count >= 4; count /= 2) {
    Value* low = builder.CreateShuffleVector(total, llvm::createSequentialMask(0, count, 0));
    total = combine(
        low, builder.CreateShuffleVector(total, llvm::createSequentialMask(count, count, 0)));
  }
  return total;
}

bool can_look_up(const Target& target, const llvm::Type* element, int lanes) {
  return target.has("avx2") && element->getScalarSizeInBits() <= 32 &&
         lanes % (target.has("avx512f") ? 16 : 8) == 0;
}

Lanes look_up(Lanes table, int size, Lanes indices) {
  llvm::IRBuilder<>& builder = table.builder();
  const bool is_wide = table.target().has("avx512f");
  const int lanes = is_wide ? 16 : 8;
  const auto register_of = [&](Lanes x, int first) {
    return x.with(
        builder.CreateShuffleVector(x.value(), llvm::createSequentialMask(first, lanes, 0)));
  };
  const Lanes entries = table.as_integer().resized(32);
  const auto count =
      static_cast<int>(llvm::cast<llvm::FixedVectorType>(indices.type())->getNumElements());
  llvm::SmallVector<Value*, 4> results;
  for (int first = 0; first < count; first += lanes) {
    const Lanes index = register_of(indices.resized(32), first);
    const auto permuted = [&](int from) {
      const auto permute =
          is_wide ? llvm::Intrinsic::x86_avx512_permvar_si_512 : llvm::Intrinsic::x86_avx2_permd;
      return index.with(builder.CreateIntrinsic(
          permute, {}, {register_of(entries, from).value(), index.value()}));
    };
    // The index's fourth bit, moved to the sign, picks between two registers.
    results.push_back(
        (size <= lanes ? permuted(0) : where((index << 28) < 0, permuted(lanes), permuted(0)))
            .value());
  }
  const Lanes found =
      table.with(results.size() == 1 ? results[0] : llvm::concatenateVectors(builder, results))
          .resized(table.bits());
  return table.is_float() ? found.as_float() : found;
}

}  // namespace quickmatch::cpu
