#include "cpu/codegen/evaluator.h"

#include <llvm/Analysis/VectorUtils.h>

#include <algorithm>

#include "cpu/codegen/arithmetic.h"
#include "cpu/codegen/control_flow.h"
#include "support/errors.h"

namespace quickmatch::cpu {

using llvm::Value;

Evaluator::Evaluator(const Nest& nest, const Target& target, llvm::IRBuilder<>& builder,
                     Value* frame)
    : nest_(nest),
      target_(target),
      builder_(builder),
      layout_(nest),
      varies_(nest.variation()),
      vector_axis_(nest.vector_axis()),

      vector_set_(nest.axes_with(Loop::Vector)),
      row_set_(nest.axes_with(Loop::Row)),
      frame_(frame),
      words_(layout_.constant(static_cast<int>(nest.exprs.size())), nullptr) {}

// Words are read at the top of the function, when they are first asked for.
Value* Evaluator::word(int index) {
  if (words_[index] == nullptr) {
    llvm::BasicBlock& entry = builder_.GetInsertBlock()->getParent()->getEntryBlock();
    llvm::IRBuilder<> top(&entry, entry.begin());
    words_[index] =
        top.CreateLoad(top.getInt64Ty(), top.CreateConstGEP1_64(top.getInt64Ty(), frame_, index));
  }
  return words_[index];
}

Scope Evaluator::entry_scope() {
  Scope scope;
  scope.lanes = nest_.schedule.lanes;
  for (int access = 0; access < std::ssize(nest_.accesses); ++access) {
    scope.addresses.push_back(
        {builder_.CreateIntToPtr(word(layout_.address(access)), builder_.getPtrTy())});
  }
  int ordinal = 0;
  for (ExprId id = 0; id < std::ssize(nest_.exprs); ++id) {
    const Expr& expr = nest_.exprs[id];
    if (expr.kind != Expr::Kind::Constant) continue;
    define(scope, id, {},
           is_fixed_constant(expr) ? literal(expr.dtype, expr.value)
                                   : from_word(expr.dtype, word(layout_.constant(ordinal++))));
  }
  return scope;
}

Value* Evaluator::literal(DType dtype, int64_t bits) {
  return from_word(dtype, builder_.getInt64(bits));
}

Value* Evaluator::from_word(DType dtype, Value* bits) {
  if (!is_float(dtype))
    return builder_.CreateTrunc(bits, register_type(builder_.getContext(), dtype));
  Value* number = builder_.CreateBitCast(bits, builder_.getDoubleTy());
  if (dtype == DType::F64) return number;
  number = builder_.CreateFPTrunc(number, builder_.getFloatTy());
  return is_half(dtype)
             ? emit_pointwise(builder_, target_, Op::Convert, DType::F32, dtype, {number})
             : number;
}

Value* Evaluator::stride(int access, int axis) {
  const Access& own = nest_.accesses[access];
  return is_fixed_stride(nest_, own, axis)
             ? builder_.getInt64(own.strides[axis] * address_unit(own))
             : word(layout_.stride(access, axis));
}

Value* Evaluator::moved(Value* address, int access, int axis, Value* coordinate) {
  if (nest_.accesses[access].strides[axis] == 0) return address;
  return builder_.CreatePtrAdd(address, builder_.CreateMul(coordinate, stride(access, axis)));
}

void Evaluator::advance(Scope& scope, int axis, Value* coordinate) {
  scope.bound |= only(axis);
  for (int access = 0; access < std::ssize(nest_.accesses); ++access) {
    if (nest_.accesses[access].strides[axis] == 0) continue;
    Value* distance = builder_.CreateMul(coordinate, stride(access, axis));
    for (Value*& address : scope.addresses[access])
      address = builder_.CreatePtrAdd(address, distance);
  }
}

void Evaluator::advance_lanes(Scope& scope, Value* lanes) {
  scope.live = builder_.CreateSub(scope.live, lanes);
  for (int access = 0; access < std::ssize(nest_.accesses); ++access) {
    if (nest_.accesses[access].strides[vector_axis_] == 0) continue;
    Value*& address = scope.addresses[access].front();
    address = builder_.CreatePtrAdd(address, builder_.CreateMul(lanes, lane_stride(access)));
  }
}

int64_t Evaluator::memo_key(ExprId id, Cell cell) const {
  const int row = (varies_[id] & row_set_) ? cell.row : 0;
  const int vector = (varies_[id] & vector_set_) ? cell.vector : 0;
  return int64_t{id} << 16 | row << 8 | vector;
}

void Evaluator::define(Scope& scope, ExprId id, Cell cell, Value* value) {
  scope.values[memo_key(id, cell)] = value;
}

Value* Evaluator::evaluate(Scope& scope, ExprId id, Cell cell) {
  if (Value* known = scope.values.lookup(memo_key(id, cell))) return known;
  Value* value = compute(scope, id, cell);
  define(scope, id, cell, value);
  return value;
}

void Evaluator::hoist(Scope& scope, Shape shape, const std::vector<bool>& among) {
  for (ExprId id = 0; id < std::ssize(nest_.exprs); ++id) {
    if ((varies_[id] & ~scope.bound) != 0 || (!among.empty() && !among[id])) continue;
    for (int row = 0; row < shape.rows; ++row) {
      for (int vector = 0; vector < shape.vectors; ++vector) evaluate(scope, id, {row, vector});
    }
  }
}

void Evaluator::prefetch(Value* address, bool is_write, int cache_level) {
  builder_.CreateIntrinsic(llvm::Intrinsic::prefetch, {builder_.getPtrTy()},
                           {address, builder_.getInt32(is_write),
                            builder_.getInt32(4 - cache_level), builder_.getInt32(1)});
}

Value* Evaluator::evaluate_vector(Scope& scope, ExprId id, Cell cell) {
  Value* value = evaluate(scope, id, cell);
  if (value->getType()->isVectorTy() || vector_axis_ == kNone) return value;
  Value*& spread = scope.values[~memo_key(id, cell)];
  if (spread == nullptr) spread = builder_.CreateVectorSplat(scope.lanes, value);
  return spread;
}

Value* Evaluator::apply(Op op, DType dtype, llvm::ArrayRef<Value*> operands) {
  return emit_pointwise(builder_, target_, op, dtype, dtype, operands);
}

Value* Evaluator::compute(Scope& scope, ExprId id, Cell cell) {
  const Expr& expr = nest_.exprs[id];
  if (expr.kind == Expr::Kind::Index) return iota(scope, expr, cell);
  if (expr.is_load()) return load(scope, expr, cell);
  invariant(expr.kind == Expr::Kind::Apply, "a reduction is read before its loops have run");
  llvm::SmallVector<Value*, 3> operands;
  DType from = expr.dtype;
  for (const ExprId arg : expr.args) {
    if (arg == kNone) break;
    operands.push_back((varies_[id] & vector_set_) ? evaluate_vector(scope, arg, cell)
                                                   : evaluate(scope, arg, cell));
    from = nest_.exprs[arg].dtype;
  }
  if (expr.op == Op::Convert && from == expr.dtype) return operands[0];
  return emit_pointwise(builder_, target_, expr.op, from, expr.dtype, operands);
}

Value* Evaluator::row_address(const Scope& scope, int access, int row) const {
  const auto& rows = scope.addresses[access];
  return rows[rows.size() == 1 ? 0 : row];
}

bool Evaluator::is_contiguous(int access) const {
  const Access& own = nest_.accesses[access];
  return own.panel_axis == vector_axis_ || own.strides[vector_axis_] == 1;
}

Value* Evaluator::lane_stride(int access) {
  return is_contiguous(access) ? builder_.getInt64(address_unit(nest_.accesses[access]))
                               : stride(access, vector_axis_);
}

Value* Evaluator::lane_address(const Scope& scope, Value* row_address, int access, int lane) {
  if (lane == 0 || nest_.accesses[access].strides[vector_axis_] == 0) return row_address;
  Value* position = builder_.getInt64(lane);
  if (scope.live != nullptr) {
    position = min(position, builder_.CreateSub(scope.live, builder_.getInt64(1)));
  }
  return builder_.CreatePtrAdd(row_address, builder_.CreateMul(position, lane_stride(access)));
}

Value* Evaluator::iota(const Scope& scope, const Expr& expr, Cell cell) {
  const auto access = static_cast<int>(expr.value);
  llvm::Type* type = register_type(builder_.getContext(), expr.dtype);
  Value* first = builder_.CreatePtrToInt(row_address(scope, access, cell.row), type);
  if (!(nest_.accesses[access].axes() & vector_set_)) return first;
  llvm::SmallVector<llvm::Constant*, 16> lanes;
  for (int lane = 0; lane < scope.lanes; ++lane) {
    lanes.push_back(llvm::ConstantInt::get(type, cell.vector * scope.lanes + lane));
  }
  Value* step =
      builder_.CreateVectorSplat(scope.lanes, builder_.CreateTrunc(lane_stride(access), type));
  return builder_.CreateAdd(builder_.CreateVectorSplat(scope.lanes, first),
                            builder_.CreateMul(llvm::ConstantVector::get(lanes), step));
}

Value* Evaluator::live_lanes(const Scope& scope) {
  Value* count = builder_.CreateTrunc(scope.live, builder_.getInt32Ty());
  return builder_.CreateICmpSLT(builder_.CreateStepVector(memory_type(DType::I32, scope.lanes)),
                                builder_.CreateVectorSplat(scope.lanes, count));
}

llvm::Type* Evaluator::memory_type(DType dtype, int lanes) {
  llvm::Type* type = register_type(builder_.getContext(), dtype == DType::Bool ? DType::U8 : dtype);
  return lanes == 1 ? type : llvm::FixedVectorType::get(type, lanes);
}

Value* Evaluator::to_memory(Value* value) {
  if (!value->getType()->isIntOrIntVectorTy(1)) return value;
  return builder_.CreateZExt(value, value->getType()->getWithNewBitWidth(8));
}

Value* Evaluator::from_memory(Value* value, DType dtype) {
  return dtype == DType::Bool ? builder_.CreateIsNotNull(value) : value;
}

llvm::AllocaInst* Evaluator::stack_slots(llvm::Type* type, int count) {
  llvm::BasicBlock& entry = builder_.GetInsertBlock()->getParent()->getEntryBlock();
  return llvm::IRBuilder<>(&entry, entry.begin()).CreateAlloca(type, builder_.getInt32(count));
}

Value* Evaluator::load(Scope& scope, const Expr& expr, Cell cell) {
  const auto access = static_cast<int>(expr.value);
  llvm::Type* element = memory_type(expr.dtype, 1);
  const auto read = [&](llvm::Type* type, Value* address) {
    return builder_.CreateAlignedLoad(type, address, llvm::Align(1));
  };
  Value* address = row_address(scope, access, cell.row);
  Value* indirect = expr.args[0] == kNone ? nullptr : evaluate(scope, expr.args[0], cell);
  if (indirect != nullptr && !indirect->getType()->isVectorTy()) {
    address = builder_.CreateGEP(element, address, std::exchange(indirect, nullptr));
  }
  if (indirect == nullptr && !(nest_.accesses[access].axes() & vector_set_)) {
    return from_memory(read(element, address), expr.dtype);
  }
  llvm::Type* type = memory_type(expr.dtype, scope.lanes);
  if (scope.is_deinterleaved)
    return load_deinterleaved(address, expr.dtype, scope.lanes, cell.vector);
  if (indirect == nullptr && is_contiguous(access)) {
    address = builder_.CreateConstGEP1_32(element, address, cell.vector * scope.lanes);
    return from_memory(read(type, address), expr.dtype);
  }
  Value* vector = llvm::PoisonValue::get(type);
  for (int lane = 0; lane < scope.lanes; ++lane) {
    Value* at = lane_address(scope, address, access, cell.vector * scope.lanes + lane);
    if (indirect != nullptr)
      at = builder_.CreateGEP(element, at, builder_.CreateExtractElement(indirect, lane));
    vector = builder_.CreateInsertElement(vector, read(element, at), lane);
  }
  return from_memory(vector, expr.dtype);
}

Value* Evaluator::load_deinterleaved(Value* address, DType dtype, int lanes, int vector) {
  const int parity = vector % 2;
  address = builder_.CreateConstGEP1_32(memory_type(dtype, 1), address, (vector - parity) * lanes);
  if (dtype == DType::BF16) {  // with the widening that follows, this is one shift or one mask
    Value* pairs =
        builder_.CreateAlignedLoad(memory_type(DType::U32, lanes), address, llvm::Align(1));
    return builder_.CreateTrunc(builder_.CreateLShr(pairs, 16 * parity), memory_type(dtype, lanes));
  }
  Value* both = builder_.CreateAlignedLoad(memory_type(dtype, 2 * lanes), address, llvm::Align(1));
  return from_memory(builder_.CreateShuffleVector(both, llvm::createStrideMask(parity, 2, lanes)),
                     dtype);
}

void Evaluator::store(Scope& scope, const Store& store, Value* value) {
  const Access& access = nest_.accesses[store.access];
  llvm::Type* element = memory_type(access.dtype, 1);
  Value* address = row_address(scope, store.access, 0);
  if (store.indirect != kNone)
    address = builder_.CreateGEP(element, address, evaluate(scope, store.indirect, {}));
  value = to_memory(value);
  const auto write = [&] { builder_.CreateAlignedStore(value, address, llvm::Align(1)); };
  if (!value->getType()->isVectorTy()) return write();

  Value* step = lane_stride(store.access);

  Value* all = builder_.getInt64(scope.lanes);
  if (!is_contiguous(store.access)) {
    Value* count = scope.live ? min(scope.live, all) : all;
    return store_lanes(address, step, value, count);
  }
  if (scope.live == nullptr || access.panel_axis != kNone) return write();  // panels are padded
  const bool has_masks =
      target_.has("avx512bw") || (target_.has("avx2") && size_of(access.dtype) >= 4);
  emit_branch(builder_, builder_.CreateICmpSGE(scope.live, all), write, [&] {
    if (!has_masks) return store_lanes(address, step, value, scope.live);
    builder_.CreateMaskedStore(value, address, llvm::Align(1), live_lanes(scope));
  });
}

void Evaluator::store_lanes(Value* address, Value* stride, Value* value, Value* count) {
  llvm::Type* element = value->getType()->getScalarType();
  Value* spill = stack_slots(value->getType(), 1);
  builder_.CreateStore(value, spill);
  emit_loop(builder_, builder_.getInt64(0), count, 1, [&](Value* lane) {
    builder_.CreateAlignedStore(
        builder_.CreateLoad(element, builder_.CreateGEP(element, spill, lane)),
        builder_.CreatePtrAdd(address, builder_.CreateMul(lane, stride)), llvm::Align(1));
  });
}

}  // namespace quickmatch::cpu
