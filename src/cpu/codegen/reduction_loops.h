// The loops over a nest's reduced axes, for one register tile.
#pragma once

#include "cpu/codegen/control_flow.h"
#include "cpu/codegen/dot_step.h"
#include "cpu/codegen/evaluator.h"
#include "cpu/ir/matmul.h"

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
  ReductionLoops(const Nest& nest, const Target& target, llvm::IRBuilder<>& builder,
                 Evaluator& evaluator);

  // Runs all the reductions from their identities, in the order of their expressions.
  Accumulators emit(Scope scope, Shape shape);

 private:
  struct Reduction {
    ExprId id;
    ExprId term;  // without its guards or its scale
  };

  void peel_guards(Reduction& sum);
  void guarded_loops(Scope& scope, int axis, size_t guards_passed, Accumulators& sums);
  void loops(Scope& scope, int axis, size_t guards_passed, Accumulators& sums);
  void partial_sum(Scope& scope, int axis, Accumulators& sums);
  void loop(Scope& scope, int axis, size_t guards_passed, Accumulators& sums);
  void slide(const Scope& scope, Accumulators& sums);
  void vector_loop(Scope& scope, Accumulators& sums);
  llvm::Value* multiply_add(llvm::Value* a, llvm::Value* b, llvm::Value* sum, DType dtype);
  void accumulate_words(Scope& scope, Accumulators& sums);
  void accumulate_2x2(std::array<Scope, 2> words, Accumulators& sums);
  void finish_dots(Accumulators& sums);
  int64_t step_bytes(Shape shape) const;
  llvm::Value* advance_cursor(const Scope& scope, llvm::Value* steps, Shape shape);
  void prefetch_stream(Scope& scope, Shape shape);
  void prefetch_burst(llvm::Value* steps);
  void accumulate(Scope& scope, int vectors, Accumulators& sums);

  const Nest& nest_;
  const Schedule& schedule_;
  llvm::IRBuilder<>& builder_;
  Evaluator& evaluator_;
  std::vector<bool> inside_;  // the expressions to compute in the outermost loop that can hold them
  const int vector_axis_;
  const int last_loop_;  // the innermost axis that is not unrolled
  const std::optional<DotSum> dot_sum_;
  const DotStep dot_step_;
  int partial_axis_ = kNone;  // from this axis inward, the terms go into a partial sum
  llvm::SmallVector<Reduction, 2> reductions_;
  // Conditions without which a sum's term is zero, each with the axes along which it varies. They
  // are the same for the whole tile, so they are branches around loops. Outermost first.
  llvm::SmallVector<std::pair<ExprId, AxisSet>, 2> guards_;
  int32_t streamed_ = kNone;         // the access that Schedule::stream_distance is for
  llvm::Value* cursor_ = nullptr;    // on the stack: how far that has been prefetched
  llvm::Value* prefetch_ = nullptr;  // holds the address to prefetch next
  llvm::Value* steps_between_bursts_ = nullptr;
};

}  // namespace quickmatch::cpu
