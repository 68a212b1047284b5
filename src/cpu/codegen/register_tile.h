// The values that are computed for a whole register tile at once: reductions and transposed loads.
#pragma once

#include "cpu/codegen/reduction_loops.h"
#include "cpu/codegen/row_loop.h"

namespace quickmatch::cpu {

// The tile is spilled to the stack and reloaded a row at a time, so that a long epilogue is
// emitted once and not for each register.
class RegisterTile {
 public:
  // Emits its set-up, so it must be made outside all loops.
  RegisterTile(const Nest& nest, const Target& target, llvm::IRBuilder<>& builder,
               Evaluator& evaluator, RowLoop& rows);

  void fill(const Scope& scope, llvm::Value* first_row, llvm::Value* rows);
  // Runs the reductions of a tile that has all its rows and columns, and hands each row over in
  // registers, as one long vector or as a scalar.
  void reduce_whole(const Scope& scope, llvm::Value* first_row,
                    llvm::function_ref<void(Scope&)> finish_row);
  // Where the tile of the nest's only reduction is spilled, row by row.
  llvm::Value* spilled_sums() const { return tiled_[0].slots; }
  // Prefetches what the epilogue will touch in the rows of `scope`.
  void prefetch_for_epilogue(const Scope& scope, int vectors);
  // Defines the values in `scope`, from that vector of that row on.
  void reload(Scope& scope, llvm::Value* row, llvm::Value* vector);

 private:
  struct Tiled {
    ExprId id;
    llvm::Type* type;
    llvm::Value* slots;
  };

  llvm::Value* slot(const Tiled& tiled, llvm::Value* row, llvm::Value* vector);
  void spill(const Tiled& tiled, Cell cell, llvm::Value* value);
  void transpose_tile(const Scope& scope);
  void reduce_tile(const Scope& scope, llvm::Value* first_row, llvm::Value* rows);
  void clobber_vector_registers();

  Accumulators accumulate(const Scope& scope, Shape shape);
  llvm::SmallVector<Carried, 8> results(Accumulators& sums, size_t index);
  void reduce(const Scope& scope, Shape shape);

  const Nest& nest_;
  const Target& target_;
  const Schedule& schedule_;
  llvm::IRBuilder<>& builder_;
  Evaluator& evaluator_;
  RowLoop& rows_;
  ReductionLoops reductions_;
  const int vector_axis_;
  const bool maps_lanes_;
  llvm::SmallVector<Tiled, 2> tiled_;
};

}  // namespace quickmatch::cpu
