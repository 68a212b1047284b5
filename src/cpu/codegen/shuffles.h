// Moving data between the lanes of vectors.
#pragma once

#include <llvm/IR/IRBuilder.h>

#include "cpu/codegen/lanes.h"

namespace quickmatch::cpu {

// Transposes n vectors of n lanes in place, where n is a power of two.
void transpose_square(llvm::IRBuilder<>& builder, llvm::MutableArrayRef<llvm::Value*> rows);

// Combines all the lanes of a power of two of vectors, or of scalars, into one scalar.
llvm::Value* reduce_horizontally(
    llvm::IRBuilder<>& builder, llvm::ArrayRef<llvm::Value*> vectors,
    llvm::function_ref<llvm::Value*(llvm::Value*, llvm::Value*)> combine);

// The same for three or four vectors at once, each of which gives one lane of the result.
llvm::Value* reduce_rows_horizontally(
    llvm::IRBuilder<>& builder, llvm::ArrayRef<llvm::Value*> rows,
    llvm::function_ref<llvm::Value*(llvm::Value*, llvm::Value*)> combine);

// Whether the target can permute its registers by this many variable indices, for such elements.
bool can_look_up(const Target& target, const llvm::Type* element, int lanes);
// table[indices], where the table has 16 lanes, and no index reaches `size`.
Lanes look_up(Lanes table, int size, Lanes indices);

}  // namespace quickmatch::cpu
