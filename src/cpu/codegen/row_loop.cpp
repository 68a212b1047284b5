#include "cpu/codegen/row_loop.h"

#include <bit>

namespace quickmatch::cpu {

using llvm::Value;

void RowLoop::prepare() {
  row_begin_ = evaluator_.number(0);
  row_end_ = evaluator_.number(1);
  if (row_set_ == 0) return;
  const int first = std::countr_zero(row_set_);
  const int last = first + std::popcount(row_set_);
  if (last == first + 1) {
    std::tie(row_begin_, row_end_) = std::pair(evaluator_.begin(first), evaluator_.end(first));
    return;
  }
  for (int axis = first; axis < last; ++axis) {
    row_end_ = builder_.CreateMul(row_end_,
                                  builder_.CreateSub(evaluator_.end(axis), evaluator_.begin(axis)));
  }
  for (const Access& access : nest_.accesses) {
    table_column_.push_back((access.axes() & row_set_) ? table_width_++ : kNone);
  }
  table_ = builder_.CreateAlloca(builder_.getInt64Ty(),
                                 builder_.CreateMul(row_end_, evaluator_.number(table_width_)));
  Carried row = {evaluator_.number(0)};
  fill_table(first, last, Carried(nest_.accesses.size(), evaluator_.number(0)), row);
}

void RowLoop::fill_table(int axis, int last, const Carried& offsets, Carried& row) {
  const auto body = [&](Value* coordinate) {
    Carried inner = offsets;
    for (int access = 0; access < std::ssize(inner); ++access) {
      if (table_column_[access] == kNone) continue;
      inner[access] = builder_.CreateAdd(
          inner[access], builder_.CreateMul(coordinate, evaluator_.stride(access, axis)));
      if (axis + 1 == last) builder_.CreateStore(inner[access], table_entry(row[0], access));
    }
    if (axis + 1 < last) return fill_table(axis + 1, last, inner, row);
    row[0] = builder_.CreateAdd(row[0], evaluator_.number(1));
  };
  emit_loop(builder_, evaluator_.begin(axis), evaluator_.end(axis), 1, body, &row);
}

Value* RowLoop::table_entry(Value* row, int access) {
  Value* index = builder_.CreateAdd(builder_.CreateMul(row, evaluator_.number(table_width_)),
                                    evaluator_.number(table_column_[access]));
  return builder_.CreateGEP(builder_.getInt64Ty(), table_, index);
}

// The row for this iteration, if the range is split into as many parts as a strip has rows.
Value* RowLoop::interleaved(Value* turn) {
  Value* parts = evaluator_.number(nest_.schedule.rows);
  Value* length = builder_.CreateUDiv(builder_.CreateSub(row_end_, row_begin_), parts);
  Value* index = builder_.CreateSub(turn, row_begin_);
  Value* strip = builder_.CreateUDiv(index, parts);
  Value* row = builder_.CreateAdd(builder_.CreateMul(builder_.CreateURem(index, parts), length),
                                  builder_.CreateAdd(strip, row_begin_));
  return builder_.CreateSelect(builder_.CreateICmpULT(strip, length), row, turn);
}

Scope RowLoop::at(Scope scope, Value* first, int count) {
  if (row_set_ == 0) return scope;
  scope.bound |= row_set_;
  const int axis = std::countr_zero(row_set_);
  llvm::SmallVector<Value*, 8> rows = {first};
  for (int row = 1; row < count; ++row) {
    Value* next = builder_.CreateAdd(first, evaluator_.number(row));
    Value* last = builder_.CreateSub(row_end_, evaluator_.number(1));
    rows.push_back(scope.has_all_rows ? next : evaluator_.min(next, last));
  }
  if (nest_.schedule.interleaves_rows) {
    for (Value*& row : rows) row = interleaved(row);
  }
  for (int access = 0; access < std::ssize(nest_.accesses); ++access) {
    const Access& own = nest_.accesses[access];
    if (!(own.axes() & row_set_)) continue;
    auto& addresses = scope.addresses[access];
    Value* base = addresses.pop_back_val();
    for (int row = 0; row < count; ++row) {
      if (own.panel_axis == axis && row > 0) {
        addresses.push_back(
            builder_.CreatePtrAdd(addresses[0], evaluator_.number(own.bytes(row * own.fields))));
      } else if (table_ != nullptr) {
        Value* offset = builder_.CreateLoad(builder_.getInt64Ty(), table_entry(rows[row], access));
        addresses.push_back(builder_.CreatePtrAdd(base, offset));
      } else {
        addresses.push_back(evaluator_.moved(base, access, axis, rows[row]));
      }
    }
  }
  return scope;
}

void RowLoop::each_strip(llvm::function_ref<void(Value*)> body) {
  if (row_set_ == 0) return body(row_begin_);
  emit_loop(builder_, row_begin_, row_end_, nest_.schedule.rows, body);
}

Value* RowLoop::strip_count() {
  return evaluator_.divide_up(builder_.CreateSub(row_end_, row_begin_),
                              evaluator_.number(nest_.schedule.rows));
}

Value* RowLoop::strip_of(Value* row) {
  return builder_.CreateUDiv(builder_.CreateSub(row, row_begin_),
                             evaluator_.number(nest_.schedule.rows));
}

Value* RowLoop::rows_in_strip(Value* first) {
  Value* most = evaluator_.number(nest_.schedule.rows);
  return row_set_ == 0 ? most : evaluator_.min(builder_.CreateSub(row_end_, first), most);
}

}  // namespace quickmatch::cpu
