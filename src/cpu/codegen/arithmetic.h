// Pointwise primitives as LLVM IR, on scalars or on vectors of any width.
//
// In registers a bool is an i1 and a half type is its i16 bit pattern.
#pragma once

#include <llvm/IR/IRBuilder.h>

#include "cpu/target/target.h"
#include "ir/op.h"

namespace quickmatch::cpu {

llvm::Type* register_type(llvm::LLVMContext& context, DType dtype);

// `op` is pointwise, or a Bitcast between elements of one size. The operands are all scalars or all
// vectors of one width, and `from` is the type of the last. Any bit pattern is safe in any lane,
// and a lane's result does not depend on the width. The builder may end up in a new block.
llvm::Value* emit_pointwise(llvm::IRBuilder<>& builder, const Target& target, Op op, DType from,
                            DType to, llvm::ArrayRef<llvm::Value*> operands);

// Rounds floats to bfloat16 as Convert does, but faster if the result is only stored.
llvm::Value* emit_packed_bf16(llvm::IRBuilder<>& builder, const Target& target,
                              llvm::Value* floats);

}  // namespace quickmatch::cpu
