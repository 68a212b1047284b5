// The loops over a nest's reduced axes, for one register tile.
#pragma once

#include "cpu/codegen/control_flow.h"
#include "cpu/codegen/evaluator.h"

namespace quickmatch::cpu {

// One value for each reduction of the nest and each cell of a register tile.
struct Accumulators {
  Shape shape;
  Carried values;

  llvm::Value*& at(size_t reduction, Cell cell) {
    return values[(reduction * shape.rows + cell.row) * shape.vectors + cell.vector];
  }
  llvm::ArrayRef<llvm::Value*> row(size_t reduction, int row) {
    return {&at(reduction, {row, 0}), static_cast<size_t>(shape.vectors)};
  }
};

class ReductionLoops {
 public:
  // Emits its set-up, so it must be made outside all loops.
  ReductionLoops(const Nest& nest, llvm::IRBuilder<>& builder, Evaluator& evaluator);

  // Runs all the reductions from their identities, in the order of their expressions.
  Accumulators emit(Scope scope, Shape shape);

 private:
  struct Reduction {
    ExprId id;
    ExprId term;  // without its guards
  };

  void peel_guards(Reduction& sum);
  void guarded_loops(Scope& scope, int axis, size_t guards_passed, Accumulators& sums);
  void loops(Scope& scope, int axis, size_t guards_passed, Accumulators& sums);
  void prefetch_burst(llvm::Value* steps);
  void accumulate(Scope& scope, int vectors, Accumulators& sums);

  const Nest& nest_;
  const Schedule& schedule_;
  llvm::IRBuilder<>& builder_;
  Evaluator& evaluator_;
  const std::vector<bool> inside_;
  const int vector_axis_;
  llvm::SmallVector<Reduction, 2> reductions_;
  // Conditions without which a sum's term is zero, each with the axes along which it varies. They
  // are the same for the whole tile, so they are branches around loops. Outermost first.
  llvm::SmallVector<std::pair<ExprId, AxisSet>, 2> guards_;
  llvm::Value* prefetch_ = nullptr;  // holds the address to prefetch next
  llvm::Value* steps_between_bursts_ = nullptr;
};

}  // namespace quickmatch::cpu
