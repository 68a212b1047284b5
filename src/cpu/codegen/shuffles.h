// Moving data between the lanes of vectors.
#pragma once

#include <llvm/IR/IRBuilder.h>

namespace quickmatch::cpu {

// Transposes n vectors of n lanes in place, where n is a power of two.
void transpose_square(llvm::IRBuilder<>& builder, llvm::MutableArrayRef<llvm::Value*> rows);

// Combines all the lanes of a power of two of vectors, or of scalars, into one scalar.
llvm::Value* reduce_horizontally(
    llvm::IRBuilder<>& builder, llvm::ArrayRef<llvm::Value*> vectors,
    llvm::function_ref<llvm::Value*(llvm::Value*, llvm::Value*)> combine);

}  // namespace quickmatch::cpu
