// A nest's expressions, loads and stores as LLVM IR, at some point in its loops.
#pragma once

#include <llvm/ADT/DenseMap.h>
#include <llvm/IR/IRBuilder.h>

#include <vector>

#include "cpu/codegen/frame.h"
#include "cpu/ir/nest.h"
#include "cpu/target/target.h"

namespace quickmatch::cpu {

// What is known inside some of the loops. An inner loop works on a copy.
struct Scope {
  AxisSet bound = 0;  // the axes whose coordinates the addresses include
  // How many points are left along the Vector axis; null where every lane is known to be in range.
  llvm::Value* live = nullptr;
  // What lies past the end may be denormal, and so slow to compute with. Only the last vector can
  // afford to mask it.
  bool masks_loads = false;
  bool has_all_rows = false;  // of its strip, so that none needs clamping
  int lanes = 1;              // of each vector value, which may span several registers
  // Of each two vectors, one has the even points and one the odd. All loads must be contiguous.
  bool is_deinterleaved = false;
  std::vector<llvm::SmallVector<llvm::Value*, 8>> addresses;  // of each access, for each row
  // For each access to words, how many elements the unrolled axes have moved it past its address.
  llvm::SmallVector<int64_t, 8> field_offsets;
  llvm::DenseMap<int64_t, llvm::Value*> values;
};

// A position in the register tile.
struct Cell {
  int row = 0;
  int vector = 0;
};

// The part of the register tile that is in use.
struct Shape {
  int rows = 1;
  int vectors = 1;
};

// An expression is a vector where it varies along the Vector axis, and a scalar elsewhere.
class Evaluator {
 public:
  Evaluator(const Nest& nest, const Target& target, llvm::IRBuilder<>& builder, llvm::Value* frame);

  Scope entry_scope();
  llvm::Value* word(int index);
  llvm::Value* stride(int access, int axis);
  llvm::Value* begin(int axis) { return word(FrameLayout::begin(axis)); }
  llvm::Value* end(int axis) { return word(FrameLayout::end(axis)); }
  llvm::Value* number(int64_t value) { return builder_.getInt64(value); }
  llvm::Value* min(llvm::Value* a, llvm::Value* b) {
    return builder_.CreateBinaryIntrinsic(llvm::Intrinsic::smin, a, b);
  }
  llvm::Value* divide_up(llvm::Value* a, llvm::Value* b) {
    return builder_.CreateUDiv(builder_.CreateAdd(a, builder_.CreateSub(b, number(1))), b);
  }
  void prefetch(llvm::Value* address, bool is_write, int cache_level);

  // Moves every address to `coordinate` along `axis`.
  void advance(Scope& scope, int axis, llvm::Value* coordinate);
  Scope unrolled(Scope scope, int axis, int coordinate);  // the same along an unrolled axis
  void advance_lanes(Scope& scope, llvm::Value* lanes);   // within a register tile
  llvm::Value* moved(llvm::Value* address, int access, int axis, llvm::Value* coordinate);

  llvm::Value* evaluate(Scope& scope, ExprId id, Cell cell);
  llvm::Value* evaluate_vector(Scope& scope, ExprId id, Cell cell);
  // Computes now whatever no further loop can change; with `among`, only of those expressions.
  void hoist(Scope& scope, Shape shape, const std::vector<bool>& among = {});
  void define(Scope& scope, ExprId id, Cell cell, llvm::Value* value);
  // The values of an expression along the Word axis, which `scope` has not entered, as the fields
  // of one 32-bit word: a vector of such words if it varies along the Vector axis.
  llvm::Value* evaluate_word(Scope& scope, ExprId id, Cell cell);
  // Where the store's array is made of words, `value` is a whole word.
  void store(Scope& scope, const Store& store, llvm::Value* value);

  // Where column `column` of the tile is, for an access that is contiguous or in panels.
  llvm::Value* column_address(llvm::Value* row_address, int access, llvm::Value* column);
  // Where lane `lane` of the tile's row is, or its last live lane if that comes first.
  llvm::Value* lane_address(const Scope& scope, llvm::Value* row_address, int access, int lane);
  llvm::Value* apply(Op op, DType dtype, llvm::ArrayRef<llvm::Value*> operands);
  llvm::Value* convert(llvm::Value* value, DType from, DType to);
  llvm::Value* literal(DType dtype, int64_t bits);

  llvm::Value* live_lanes(llvm::Value* count, int lanes);
  // Bools are bytes in memory.
  llvm::Type* memory_type(DType dtype, int lanes);
  llvm::Value* to_memory(llvm::Value* value);
  llvm::Value* from_memory(llvm::Value* value, DType dtype);
  llvm::AllocaInst* stack_slots(llvm::Type* type, int count);

 private:
  int64_t memo_key(ExprId id, Cell cell) const;
  llvm::Value* compute(Scope& scope, ExprId id, Cell cell);
  llvm::Value* from_word(DType dtype, llvm::Value* bits);
  llvm::Value* iota(const Scope& scope, const Expr& expr, Cell cell);
  llvm::Value* load(Scope& scope, const Expr& expr, Cell cell);
  llvm::Value* read(Scope& scope, const Expr& expr, Cell cell, llvm::Type* element);
  llvm::Value* load_deinterleaved(llvm::Value* address, DType dtype, int lanes, int vector);
  llvm::Value* row_address(const Scope& scope, int access, int row);
  llvm::Value* lane_stride(int access);
  bool is_contiguous(int access) const;
  bool has_masks(llvm::Type* element) const;
  void store_lanes(llvm::Value* address, llvm::Value* stride, llvm::Value* value,
                   llvm::Value* count);

  const Nest& nest_;
  const Target& target_;
  llvm::IRBuilder<>& builder_;
  const FrameLayout layout_;
  const std::vector<AxisSet> varies_;
  const int vector_axis_;

  const AxisSet vector_set_;
  const AxisSet row_set_;
  llvm::Value* frame_;
  std::vector<llvm::Value*> words_;
};

}  // namespace quickmatch::cpu
