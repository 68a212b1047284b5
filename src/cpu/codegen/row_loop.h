// The loop over a nest's Row axes, a strip of rows at a time.
#pragma once

#include "cpu/codegen/control_flow.h"
#include "cpu/codegen/evaluator.h"

namespace quickmatch::cpu {

// One Row axis is its own loop. Several are flattened through a table of each row's offsets, so
// that a strip can run on from one line of an image into the next. With none, there is one strip.
class RowLoop {
 public:
  RowLoop(const Nest& nest, llvm::IRBuilder<>& builder, Evaluator& evaluator)
      : nest_(nest),
        builder_(builder),
        evaluator_(evaluator),
        row_set_(nest.axes_with(Loop::Row)) {}

  void prepare();  // once, outside all loops
  bool exists() const { return row_set_ != 0; }
  void each_strip(llvm::function_ref<void(llvm::Value* first)> body);
  llvm::Value* rows_in_strip(llvm::Value* first);
  llvm::Value* strip_count();
  llvm::Value* strip_of(llvm::Value* row);  // counting from zero
  // The scope for `count` rows from `first` on. Rows past the end repeat the last one.
  Scope at(Scope scope, llvm::Value* first, int count);

 private:
  void fill_table(int axis, int last, const Carried& offsets, Carried& row);
  llvm::Value* table_entry(llvm::Value* row, int access);
  llvm::Value* interleaved(llvm::Value* turn);

  const Nest& nest_;
  llvm::IRBuilder<>& builder_;
  Evaluator& evaluator_;
  const AxisSet row_set_;
  llvm::Value* row_begin_ = nullptr;
  llvm::Value* row_end_ = nullptr;
  llvm::Value* table_ = nullptr;
  llvm::SmallVector<int, 8> table_column_;
  int table_width_ = 0;
};

}  // namespace quickmatch::cpu
