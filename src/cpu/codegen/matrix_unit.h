// A register tile on a matrix unit, such as Intel's AMX.
#pragma once

#include "cpu/codegen/dot_step.h"
#include "cpu/codegen/row_loop.h"
#include "cpu/ir/matmul.h"

namespace quickmatch::cpu {

// Runs a nest's sum for a strip of up to 32 rows and 32 columns, in four tile registers. Each half
// of the strip is evenly spaced in memory, and is read whole even if it has fewer rows. The
// portable expansion takes the same addresses and strides.
class MatrixUnit {
 public:
  MatrixUnit(const Nest& nest, const Target& target, llvm::IRBuilder<>& builder,
             Evaluator& evaluator, RowLoop& rows);

  static constexpr int kDotsPerStep = 4;
  using AfterDot = llvm::function_ref<void(int dot)>;

  llvm::Value* step_count();
  // Leaves the strip's tile row by row in `results`, which it writes only after its last step. The
  // unit works beside the vector units, so what `after_dot` emits is nearly free.
  void multiply(const Scope& scope, llvm::Value* first_row, llvm::Value* results,
                AfterDot after_dot);

 private:
  struct Operands;

  llvm::Value* number(int64_t value) { return evaluator_.number(value); }
  llvm::Value* on_tile(llvm::Intrinsic::ID intrinsic, int rows, int words,
                       llvm::ArrayRef<llvm::Value*> operands);
  void each_step(const Scope& scope, int axis, Carried& carried,
                 llvm::function_ref<void(const Operands&)> body);
  Operands operands_at(const Scope& scope, llvm::Value* words_left);
  Operands pad_with_zeros(const Operands& operands, llvm::Value* words_left);
  void multiply_tiles(const Operands& operands, Carried& sums, AfterDot after_dot);
  void emulate(const Operands& operands, llvm::Value* sums);

  const Nest& nest_;
  llvm::IRBuilder<>& builder_;
  Evaluator& evaluator_;
  RowLoop& rows_;
  const DotStep step_;
  const Matmul matmul_;
  const int first_reduced_;
  const int word_loop_;
  const int height_;  // of a tile register of sums
  const int words_;   // in a step
};

}  // namespace quickmatch::cpu
