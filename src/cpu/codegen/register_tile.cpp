#include "cpu/codegen/register_tile.h"

#include <llvm/Analysis/VectorUtils.h>
#include <llvm/IR/InlineAsm.h>

#include <algorithm>
#include <numeric>

#include "cpu/codegen/shuffles.h"
#include "support/rounding.h"

namespace quickmatch::cpu {

using llvm::Value;

RegisterTile::RegisterTile(const Nest& nest, const Target& target, llvm::IRBuilder<>& builder,
                           Evaluator& evaluator, RowLoop& rows)
    : nest_(nest),
      target_(target),
      schedule_(nest.schedule),
      builder_(builder),
      evaluator_(evaluator),
      rows_(rows),
      reductions_(nest, target, builder, evaluator),
      vector_axis_(nest.vector_axis()),
      maps_lanes_(nest.maps_lanes()) {
  for (ExprId id = 0; id < std::ssize(nest.exprs); ++id) {
    const Expr& expr = nest.exprs[id];
    if (expr.kind == Expr::Kind::Reduce ||
        (expr.is_load() && nest.accesses[expr.value].is_transposed)) {
      llvm::Type* type = evaluator.memory_type(expr.dtype, maps_lanes_ ? schedule_.lanes : 1);
      tiled_.push_back({id, type, evaluator.stack_slots(type, schedule_.rows * schedule_.vectors)});
    }
  }
}

void RegisterTile::fill(const Scope& scope, Value* first_row, Value* rows) {
  if (tiled_.empty()) return;
  if (!nest_.has_reduction()) return transpose_tile(rows_.at(scope, first_row, 1));
  if (2 * std::ssize(tiled_) * schedule_.rows * schedule_.vectors > target_.vector_registers) {
    clobber_vector_registers();
  }
  reduce_tile(scope, first_row, rows);
}

void RegisterTile::reload(Scope& scope, Value* row, Value* vector) {
  for (const Tiled& tiled : tiled_) {
    const DType dtype = nest_.exprs[tiled.id].dtype;
    llvm::Type* type = evaluator_.memory_type(dtype, maps_lanes_ ? scope.lanes : 1);
    Value* value = builder_.CreateAlignedLoad(type, slot(tiled, row, vector), llvm::Align(1));
    evaluator_.define(scope, tiled.id, {}, evaluator_.from_memory(value, dtype));
  }
}

Value* RegisterTile::slot(const Tiled& tiled, Value* row, Value* vector) {
  Value* index =
      builder_.CreateAdd(builder_.CreateMul(row, evaluator_.number(schedule_.vectors)), vector);
  return builder_.CreateGEP(tiled.type, tiled.slots, index);
}

void RegisterTile::spill(const Tiled& tiled, Cell cell, Value* value) {
  builder_.CreateStore(value,
                       slot(tiled, evaluator_.number(cell.row), evaluator_.number(cell.vector)));
}

void RegisterTile::transpose_tile(const Scope& scope) {
  const int lanes = schedule_.lanes;
  for (const Tiled& tiled : tiled_) {
    const auto access = static_cast<int>(nest_.exprs[tiled.id].value);
    for (int vector = 0; vector < schedule_.vectors; ++vector) {
      llvm::SmallVector<Value*, 16> square;
      for (int lane = 0; lane < lanes; ++lane) {
        Value* address = evaluator_.lane_address(scope, scope.addresses[access][0], access,
                                                 vector * lanes + lane);
        square.push_back(builder_.CreateAlignedLoad(tiled.type, address, llvm::Align(1)));
      }
      transpose_square(builder_, square);
      for (int row = 0; row < lanes; ++row) spill(tiled, {row, vector}, square[row]);
    }
  }
}

// Tiles at the edges get smaller loops of their own, so that little work is wasted on them.
void RegisterTile::reduce_tile(const Scope& scope, Value* first_row, Value* rows) {
  const auto run = [&](Shape shape) { reduce(rows_.at(scope, first_row, shape.rows), shape); };
  const auto by_rows = [&](auto& self, int count) -> void {
    const int fewer = count - std::max(2, schedule_.rows / 3);
    if (fewer < 1 || !maps_lanes_ || schedule_.taps > 0) return run({count, schedule_.vectors});
    emit_branch(
        builder_, builder_.CreateICmpSGT(rows, evaluator_.number(fewer)),
        [&] { run({count, schedule_.vectors}); }, [&] { self(self, fewer); });
  };
  if (!maps_lanes_ || schedule_.vectors == 1) return by_rows(by_rows, schedule_.rows);
  const auto half = static_cast<int>(divide_up(schedule_.vectors, 2));
  emit_branch(
      builder_, builder_.CreateICmpSGT(scope.live, evaluator_.number(half * schedule_.lanes)),
      [&] { by_rows(by_rows, schedule_.rows); }, [&] { run({schedule_.rows, half}); });
}

// Left alone, LLVM keeps the epilogue's constants in registers and spills the sums instead.
void RegisterTile::clobber_vector_registers() {
  std::string clobbers;
  for (int index = 0; index < target_.vector_registers; ++index) {
    clobbers += (index > 0 ? ",~{" : "~{") + std::string(target_.is_x86() ? "xmm" : "v") +
                std::to_string(index) + "}";
  }
  builder_.CreateCall(llvm::InlineAsm::get(llvm::FunctionType::get(builder_.getVoidTy(), false), "",
                                           clobbers, true));
}

// The epilogue visits a short run of many rows, which no hardware prefetcher foresees.
void RegisterTile::prefetch_for_epilogue(const Scope& scope, int vectors) {
  if (!maps_lanes_ || !rows_.exists()) return;
  for (int index = 0; index < std::ssize(nest_.accesses); ++index) {
    const Access& access = nest_.accesses[index];
    if (access.array == kNone || access.strides[vector_axis_] != 1 ||
        !(access.axes() & nest_.axes_with(Loop::Row)) ||
        (access.axes() & nest_.axes_with(Role::Reduce))) {
      continue;
    }
    const int64_t bytes = int64_t{vectors} * schedule_.lanes * size_of(access.dtype);
    for (Value* row : scope.addresses[index]) {
      for (int64_t last = bytes - 1; last >= 0; last -= kCacheLine) {
        evaluator_.prefetch(builder_.CreatePtrAdd(row, evaluator_.number(last)), access.is_write,
                            1);
      }
    }
  }
}

Accumulators RegisterTile::accumulate(const Scope& scope, Shape shape) {
  prefetch_for_epilogue(scope, shape.vectors);
  return reductions_.emit(scope, shape);
}

// For each row, its vectors or, where the lanes run along the reduction, its one scalar.
llvm::SmallVector<Carried, 8> RegisterTile::results(Accumulators& sums, size_t index) {
  const Expr& reduction = nest_.exprs[tiled_[index].id];
  const auto combine = [&](Value* a, Value* b) {
    return evaluator_.apply(reduction.op, reduction.dtype, {a, b});
  };
  llvm::SmallVector<Carried, 8> rows;
  for (int row = 0; row < sums.shape.rows; ++row) rows.emplace_back(sums.row(index, row));
  if (maps_lanes_) return rows;
  if ((rows.size() != 3 && rows.size() != 4) || schedule_.lanes < 4 ||
      size_of(reduction.dtype) != 4) {
    for (Carried& row : rows) row = {reduce_horizontally(builder_, row, combine)};
    return rows;
  }
  Carried vectors;
  for (const Carried& row : rows)
    vectors.push_back(std::accumulate(row.begin() + 1, row.end(), row[0], combine));
  Value* totals = reduce_rows_horizontally(builder_, vectors, combine);
  for (size_t row = 0; row < rows.size(); ++row)
    rows[row] = {builder_.CreateExtractElement(totals, row)};
  return rows;
}

void RegisterTile::reduce_whole(const Scope& scope, Value* first_row,
                                llvm::function_ref<void(Scope&)> finish_row) {
  const Shape shape{schedule_.rows, schedule_.vectors};
  if (maps_lanes_) clobber_vector_registers();
  Accumulators sums = accumulate(rows_.at(scope, first_row, shape.rows), shape);
  llvm::SmallVector<llvm::SmallVector<Carried, 8>, 2> all;
  for (size_t index = 0; index < tiled_.size(); ++index) all.push_back(results(sums, index));
  for (int row = 0; row < shape.rows; ++row) {
    Scope inner = rows_.at(scope, builder_.CreateAdd(first_row, evaluator_.number(row)), 1);
    if (maps_lanes_) inner.lanes = schedule_.columns();
    for (size_t index = 0; index < tiled_.size(); ++index) {
      const Carried& own = all[index][row];
      evaluator_.define(inner, tiled_[index].id, {},
                        maps_lanes_ ? llvm::concatenateVectors(builder_, own) : own[0]);
    }
    finish_row(inner);
  }
}

void RegisterTile::reduce(const Scope& scope, Shape shape) {
  Accumulators sums = accumulate(scope, shape);
  for (size_t index = 0; index < tiled_.size(); ++index) {
    for (const auto [row, values] : llvm::enumerate(results(sums, index))) {
      for (const auto [vector, value] : llvm::enumerate(values)) {
        spill(tiled_[index], {static_cast<int>(row), static_cast<int>(vector)},
              evaluator_.to_memory(value));
      }
    }
  }
}

}  // namespace quickmatch::cpu
