// One row of the table of dot instructions as LLVM IR: its intrinsic, or its portable expansion.
#pragma once

#include <array>

#include "cpu/codegen/lanes.h"

namespace quickmatch::cpu {

// Operands are vectors of 32-bit words, and sums are vectors of the accumulator type.
class DotStep {
 public:
  using Pair = std::array<llvm::Value*, 2>;

  DotStep(llvm::IRBuilder<>& builder, const Target& target, const Dot& dot)
      : builder_(builder), target_(target), dot_(dot) {}

  llvm::Value* add(llvm::Value* sum, llvm::Value* a, llvm::Value* b) const;
  // For a Matrix2x2 row: two rows of sums, and for each of two words, the rows' scalars and a
  // vector.
  void add_2x2(Pair& sums, const std::array<Pair, 2>& a, const Pair& b) const;

  // An instruction may hold its sums in a layout of its own. These give the plain one.
  llvm::Value* finish(llvm::Value* sum) const;
  void finish_2x2(Pair& sums) const;

  // What the instruction computes in each lane, in operations that every processor has.
  llvm::Value* expansion(llvm::Value* sum, llvm::Value* a, llvm::Value* b) const;

 private:
  llvm::Value* call(std::string_view name, llvm::ArrayRef<llvm::Value*> operands) const;
  llvm::Value* shuffle(llvm::Value* first, llvm::Value* second, std::array<int, 4> picks) const;

  llvm::IRBuilder<>& builder_;
  const Target& target_;
  const Dot dot_;
};

}  // namespace quickmatch::cpu
