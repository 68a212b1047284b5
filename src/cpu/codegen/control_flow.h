// Structured loops and branches on top of LLVM's IRBuilder.
#pragma once

#include <llvm/ADT/STLFunctionalExtras.h>
#include <llvm/IR/IRBuilder.h>
#include <llvm/IR/MDBuilder.h>

namespace quickmatch::cpu {

using Carried = llvm::SmallVector<llvm::Value*, 12>;

inline llvm::BasicBlock* new_block(llvm::IRBuilder<>& builder) {
  return llvm::BasicBlock::Create(builder.getContext(), "", builder.GetInsertBlock()->getParent());
}

// for (index = begin; index < end; index += step) body(index), where the body updates `carried`.
// Unless `may_be_empty`, the caller promises that begin < end.
inline void emit_loop(llvm::IRBuilder<>& builder, llvm::Value* begin, llvm::Value* end,
                      llvm::Value* step, llvm::function_ref<void(llvm::Value*)> body,
                      Carried* carried = nullptr, bool may_be_empty = false) {
  Carried none;
  Carried& values = carried != nullptr ? *carried : none;
  const Carried initial = values;
  llvm::BasicBlock* before = builder.GetInsertBlock();
  llvm::BasicBlock* head = new_block(builder);
  llvm::BasicBlock* after = new_block(builder);
  if (may_be_empty) {
    builder.CreateCondBr(builder.CreateICmpSLT(begin, end), head, after);
  } else {
    builder.CreateBr(head);
  }

  const auto join = [&](llvm::Value* first) {
    llvm::PHINode* phi = builder.CreatePHI(first->getType(), 2);
    phi->addIncoming(first, before);
    return phi;
  };
  builder.SetInsertPoint(head);
  llvm::PHINode* index = join(begin);
  llvm::SmallVector<llvm::PHINode*, 12> phis;
  for (llvm::Value*& value : values) value = phis.emplace_back(join(value));
  body(index);
  llvm::Value* next = builder.CreateNSWAdd(index, step);
  llvm::BasicBlock* latch = builder.GetInsertBlock();
  index->addIncoming(next, latch);
  for (size_t slot = 0; slot < phis.size(); ++slot) phis[slot]->addIncoming(values[slot], latch);
  builder.CreateCondBr(builder.CreateICmpSLT(next, end), head, after);

  after->moveAfter(latch);
  builder.SetInsertPoint(after);
  for (size_t slot = 0; may_be_empty && slot < phis.size(); ++slot) {
    llvm::PHINode* result = join(initial[slot]);
    result->addIncoming(values[slot], latch);
    values[slot] = result;
  }
}

inline void emit_loop(llvm::IRBuilder<>& builder, llvm::Value* begin, llvm::Value* end,
                      int64_t step, llvm::function_ref<void(llvm::Value*)> body,
                      Carried* carried = nullptr, bool may_be_empty = false) {
  emit_loop(builder, begin, end, builder.getInt64(step), body, carried, may_be_empty);
}

// if (condition) body(), where the body updates `carried`.
inline void emit_if(llvm::IRBuilder<>& builder, llvm::Value* condition, Carried& carried,
                    llvm::function_ref<void()> body, bool is_rare = false) {
  const Carried initial = carried;
  llvm::BasicBlock* before = builder.GetInsertBlock();
  llvm::BasicBlock* inside = new_block(builder);
  llvm::BasicBlock* after = new_block(builder);
  builder.CreateCondBr(
      condition, inside, after,
      is_rare ? llvm::MDBuilder(builder.getContext()).createUnlikelyBranchWeights() : nullptr);
  builder.SetInsertPoint(inside);
  body();
  inside = builder.GetInsertBlock();
  builder.CreateBr(after);
  after->moveAfter(inside);
  builder.SetInsertPoint(after);
  for (size_t slot = 0; slot < carried.size(); ++slot) {
    llvm::PHINode* phi = builder.CreatePHI(initial[slot]->getType(), 2);
    phi->addIncoming(initial[slot], before);
    phi->addIncoming(carried[slot], inside);
    carried[slot] = phi;
  }
}

inline void emit_branch(llvm::IRBuilder<>& builder, llvm::Value* condition,
                        llvm::function_ref<void()> if_true, llvm::function_ref<void()> if_false) {
  llvm::BasicBlock* first = new_block(builder);
  llvm::BasicBlock* second = new_block(builder);
  llvm::BasicBlock* after = new_block(builder);
  builder.CreateCondBr(condition, first, second);
  for (const auto& [block, body] : {std::pair(first, if_true), std::pair(second, if_false)}) {
    builder.SetInsertPoint(block);
    body();
    builder.CreateBr(after);
  }
  builder.SetInsertPoint(after);
}

}  // namespace quickmatch::cpu
