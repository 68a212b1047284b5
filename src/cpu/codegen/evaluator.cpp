#include "cpu/codegen/evaluator.h"

#include <llvm/Analysis/VectorUtils.h>

#include <algorithm>
#include <bit>

#include "cpu/codegen/arithmetic.h"
#include "cpu/codegen/control_flow.h"
#include "cpu/codegen/shuffles.h"
#include "cpu/codegen/words.h"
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
    Value* address =
        is_fixed_address(nest_, nest_.accesses[access]) ? number(0) : word(layout_.address(access));
    scope.addresses.push_back({builder_.CreateIntToPtr(address, builder_.getPtrTy())});
  }
  scope.field_offsets.resize(nest_.accesses.size());
  int ordinal = 0;
  for (ExprId id = 0; id < std::ssize(nest_.exprs); ++id) {
    const Expr& expr = nest_.exprs[id];
    if (expr.kind != Expr::Kind::Constant) continue;
    define(scope, id, {},
           is_fixed_constant(nest_, expr)
               ? literal(expr.dtype, expr.value)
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
  return is_fixed_stride(nest_, own, axis) ? builder_.getInt64(own.bytes(own.strides[axis]))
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

Scope Evaluator::unrolled(Scope scope, int axis, int coordinate) {
  scope.bound |= only(axis);
  for (int access = 0; access < std::ssize(nest_.accesses); ++access) {
    const Access& own = nest_.accesses[access];
    if (own.fields > 1) {
      scope.field_offsets[access] += own.strides[axis] * coordinate;
    } else if (coordinate > 0) {
      for (Value*& address : scope.addresses[access])
        address = moved(address, access, axis, number(coordinate));
    }
  }
  return scope;
}

void Evaluator::advance_lanes(Scope& scope, Value* lanes) {
  scope.live = builder_.CreateSub(scope.live, lanes);
  scope.masks_loads = true;
  for (int access = 0; access < std::ssize(nest_.accesses); ++access) {
    if (nest_.accesses[access].strides[vector_axis_] == 0) continue;
    Value*& address = scope.addresses[access].front();
    address = column_address(address, access, lanes);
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

Value* Evaluator::convert(Value* value, DType from, DType to) {
  return emit_pointwise(builder_, target_, Op::Convert, from, to, {value});
}

Value* Evaluator::compute(Scope& scope, ExprId id, Cell cell) {
  const Expr& expr = nest_.exprs[id];
  if (expr.kind == Expr::Kind::Index) return iota(scope, expr, cell);
  if (expr.is_load()) return load(scope, expr, cell);
  invariant(expr.kind == Expr::Kind::Apply, "a reduction is read before its loops have run");
  if (expr.op == Op::Select && (varies_[expr.args[0]] & ~nest_.unrolled_axes()) == 0) {
    if (auto* known = llvm::dyn_cast<llvm::ConstantInt>(evaluate(scope, expr.args[0], cell))) {
      const ExprId chosen = expr.args[known->isZero() ? 2 : 1];
      return (varies_[id] & vector_set_) ? evaluate_vector(scope, chosen, cell)
                                         : evaluate(scope, chosen, cell);
    }
  }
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

Value* Evaluator::evaluate_word(Scope& scope, ExprId id, Cell cell) {
  const int64_t key = memo_key(id, cell) | int64_t{1} << 48;
  if (Value* known = scope.values.lookup(key)) return known;
  const int axis = std::countr_zero(nest_.axes_with(Loop::Word));
  const auto terms = static_cast<int>(nest_.axes[axis].extent);
  const Expr* source = &nest_.exprs[id];
  if (source->kind == Expr::Kind::Apply && source->op == Op::Convert && is_integer(source->dtype)) {
    const Expr& narrow = nest_.exprs[source->args[0]];
    if (is_exact_conversion(narrow.dtype, source->dtype)) source = &narrow;
  }
  // Where the terms lie evenly spaced in a word of memory, they are all extracted at once.
  if (source->is_load() && !source->is_indirect()) {
    const Access& access = nest_.accesses[source->value];
    const bool is_whole_word =
        access.fields > 1 || (!(access.axes() & vector_set_) && access.bits() * terms == kWordBits);
    if (is_whole_word && access.strides[axis] * access.bits() * terms == kWordBits) {
      const Lanes word(builder_, target_, read(scope, *source, cell, builder_.getInt32Ty()));
      const Field field{static_cast<int>(scope.field_offsets[source->value] % access.fields),
                        access.bits(), is_signed(access.dtype)};
      return scope.values[key] = extract_fields(word, field, kWordBits / terms).value();
    }
  }
  std::optional<Lanes> word;
  for (int term = 0; term < terms; ++term) {
    Scope inner = unrolled(scope, axis, term);
    word = insert_field(word, {builder_, target_, evaluate(inner, id, cell)},
                        {term, kWordBits / terms});
  }
  return scope.values[key] = word->value();
}

Value* Evaluator::row_address(const Scope& scope, int access, int row) {
  const auto& rows = scope.addresses[access];
  Value* address = rows[rows.size() == 1 ? 0 : row];
  const int64_t words = scope.field_offsets[access] / nest_.accesses[access].fields;
  return words == 0 ? address : builder_.CreateConstGEP1_64(builder_.getInt32Ty(), address, words);
}

bool Evaluator::is_contiguous(int access) const {
  const Access& own = nest_.accesses[access];
  return own.panel_axis == vector_axis_ || (own.fields == 1 && own.strides[vector_axis_] == 1);
}

bool Evaluator::has_masks(llvm::Type* element) const {
  return target_.has("avx512bw") || (target_.has("avx2") && element->getScalarSizeInBits() >= 32);
}

Value* Evaluator::lane_stride(int access) {
  const Access& own = nest_.accesses[access];
  return is_contiguous(access) ? number(own.bytes(own.fields)) : stride(access, vector_axis_);
}

Value* Evaluator::column_address(Value* row_address, int access, Value* column) {
  const Access& own = nest_.accesses[access];
  if (own.panel_axis == vector_axis_ && own.panel_width < nest_.schedule.columns()) {
    Value* within = builder_.CreateURem(column, number(own.panel_width));
    row_address = moved(row_address, access, vector_axis_, builder_.CreateSub(column, within));
    column = within;
  }
  return builder_.CreatePtrAdd(row_address, builder_.CreateMul(column, lane_stride(access)));
}

Value* Evaluator::lane_address(const Scope& scope, Value* row_address, int access, int lane) {
  // The vectors that pad a panel have no live lane at all.
  if ((lane == 0 && !scope.masks_loads) || nest_.accesses[access].strides[vector_axis_] == 0) {
    return row_address;
  }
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

Value* Evaluator::live_lanes(Value* count, int lanes) {
  count = builder_.CreateTrunc(count, builder_.getInt32Ty());
  return builder_.CreateICmpSLT(builder_.CreateStepVector(memory_type(DType::I32, lanes)),
                                builder_.CreateVectorSplat(lanes, count));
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
  const Access& access = nest_.accesses[expr.value];
  if (access.fields == 1) {
    return from_memory(read(scope, expr, cell, memory_type(expr.dtype, 1)), expr.dtype);
  }
  const Lanes word(builder_, target_, read(scope, expr, cell, builder_.getInt32Ty()));
  const Field field{static_cast<int>(scope.field_offsets[expr.value] % access.fields),
                    access.bits(), is_signed(expr.dtype)};
  return extract_fields(word, field, kWordBits).resized(8 * size_of(expr.dtype)).value();
}

// One `element` for each lane, or just one if the lanes would all be the same.
Value* Evaluator::read(Scope& scope, const Expr& expr, Cell cell, llvm::Type* element) {
  const auto access = static_cast<int>(expr.value);
  const Access& own = nest_.accesses[access];
  const auto read_at = [&](Value* address, int lanes) {
    llvm::Type* type = lanes == 1 ? element : llvm::FixedVectorType::get(element, lanes);
    return builder_.CreateAlignedLoad(type, address, llvm::Align(1));
  };
  Value* address = row_address(scope, access, cell.row);
  Value* indirect = expr.is_indirect() ? evaluate(scope, expr.args[0], cell) : nullptr;
  if (indirect != nullptr && !indirect->getType()->isVectorTy()) {
    address = builder_.CreateGEP(element, address, std::exchange(indirect, nullptr));
  }
  const bool moves_with_lanes = (own.axes() & vector_set_) != 0;
  if (indirect == nullptr && !moves_with_lanes) return read_at(address, 1);
  if (scope.is_deinterleaved)
    return load_deinterleaved(address, expr.dtype, scope.lanes, cell.vector);
  const int first = cell.vector * scope.lanes;
  if (indirect == nullptr && is_contiguous(access)) {
    if (scope.masks_loads && own.panel_axis == kNone && has_masks(element)) {
      llvm::Type* type = llvm::FixedVectorType::get(element, scope.lanes);
      return builder_.CreateMaskedLoad(type, address, llvm::Align(1),
                                       live_lanes(scope.live, scope.lanes),
                                       llvm::Constant::getNullValue(type));
    }
    const int run =
        own.panel_axis == vector_axis_ ? std::min<int>(scope.lanes, own.panel_width) : scope.lanes;
    llvm::SmallVector<Value*, 2> runs;
    for (int lane = 0; lane < scope.lanes; lane += run) {
      runs.push_back(read_at(column_address(address, access, number(first + lane)), run));
    }
    return runs.size() == 1 ? runs[0] : llvm::concatenateVectors(builder_, runs);
  }
  if (const int64_t step = moves_with_lanes ? own.strides[vector_axis_] : 0;
      is_shuffled_stride(step) && indirect == nullptr && scope.live == nullptr && own.fields == 1 &&
      own.panel_axis == kNone) {
    const int lowest = step < 0 ? first + scope.lanes - 1 : first;
    Value* all = read_at(column_address(address, access, number(lowest)),
                         static_cast<int>(std::abs(step)) * scope.lanes);
    if (step < 0) return builder_.CreateVectorReverse(all);
    return builder_.CreateShuffleVector(all, llvm::createStrideMask(0, step, scope.lanes));
  }
  if (own.table_size > 0 && !moves_with_lanes && can_look_up(target_, element, scope.lanes)) {
    const Lanes table(builder_, target_, read_at(address, kMaxTableSize));
    return look_up(table, own.table_size, table.with(indirect)).value();
  }
  Value* vector = llvm::PoisonValue::get(llvm::FixedVectorType::get(element, scope.lanes));
  for (int lane = 0; lane < scope.lanes; ++lane) {
    Value* at = lane_address(scope, address, access, first + lane);
    if (indirect != nullptr) {
      at = builder_.CreateGEP(element, at, builder_.CreateExtractElement(indirect, lane));
    }
    vector = builder_.CreateInsertElement(vector, read_at(at, 1), lane);
  }
  return vector;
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
  return builder_.CreateShuffleVector(both, llvm::createStrideMask(parity, 2, lanes));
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
  emit_branch(builder_, builder_.CreateICmpSGE(scope.live, all), write, [&] {
    if (!has_masks(element)) return store_lanes(address, step, value, scope.live);
    builder_.CreateMaskedStore(value, address, llvm::Align(1), live_lanes(scope.live, scope.lanes));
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
