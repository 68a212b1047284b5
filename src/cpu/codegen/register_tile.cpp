#include "cpu/codegen/register_tile.h"

#include <llvm/Analysis/VectorUtils.h>
#include <llvm/IR/InlineAsm.h>

#include <algorithm>
#include <bit>
#include <numeric>

#include "support/rounding.h"

namespace quickmatch::cpu {
namespace {

using llvm::Value;

constexpr int64_t kCacheLine = 64;

// Turns a square of vectors: interleaving within 128-bit groups, then swapping whole groups, which
// are the shuffles that processors do in one step.
void transpose_square(llvm::IRBuilder<>& builder, llvm::MutableArrayRef<Value*> rows) {
  const auto size = static_cast<int>(rows.size());
  const int group =
      std::min<int>(size, 128 / static_cast<int>(rows[0]->getType()->getScalarSizeInBits()));
  llvm::SmallVector<int, 16> mask(size);
  const auto round = [&](auto source) {
    const llvm::SmallVector<Value*, 16> old(rows.begin(), rows.end());
    for (int row = 0; row < size; ++row) {
      const auto [first, second] = source(row);
      rows[row] = builder.CreateShuffleVector(old[first], old[second], mask);
    }
  };
  for (int width = 1; width < group; width *= 2) {
    round([&](int row) {
      for (int lane = 0; lane < size; ++lane) {
        mask[lane] =
            lane % 2 * size + lane / group * group + row % 2 * group / 2 + lane % group / 2;
      }
      const int first = row / group * group + row % group / 2;
      return std::pair(first, first + group / 2);
    });
  }
  for (int bit = group; bit < size; bit *= 2) {
    round([&](int row) {
      for (int lane = 0; lane < size; ++lane) {
        mask[lane] = ((lane & bit) ? size : 0) + (lane & ~bit) + (row & bit);
      }
      return std::pair(row & ~bit, row | bit);
    });
  }
}

// A fold may take its terms in any order, and bfloat16 is widened fastest from where it lies.
bool is_better_unzipped(const Nest& nest, const std::vector<bool>& inside) {
  const int folded = nest.vector_axis();
  const std::vector<AxisSet> varies = nest.variation();
  bool gains = false;
  for (size_t id = 0; id < nest.exprs.size(); ++id) {
    const Expr& expr = nest.exprs[id];
    if (!inside[id] || !expr.has_access() || !(varies[id] & only(folded))) continue;
    if (!expr.is_load() || nest.accesses[expr.value].strides[folded] != 1 ||
        (expr.args[0] != kNone && (varies[expr.args[0]] & only(folded)))) {
      return false;
    }
    gains |= expr.dtype == DType::BF16 &&
             (nest.schedule.rows == 1 || (varies[id] & nest.axes_with(Loop::Row)));
  }
  return gains && nest.schedule.vectors % 2 == 0;
}

Value*& accumulator(Carried& all, Shape shape, size_t reduction, Cell cell) {
  return all[(reduction * shape.rows + cell.row) * shape.vectors + cell.vector];
}

}  // namespace

RegisterTile::RegisterTile(const Nest& nest, const Target& target, llvm::IRBuilder<>& builder,
                           Evaluator& evaluator, RowLoop& rows)
    : nest_(nest),
      target_(target),
      schedule_(nest.schedule),
      builder_(builder),
      evaluator_(evaluator),
      rows_(rows),
      inside_(nest.inside_reduction()),
      vector_axis_(nest.vector_axis()),
      maps_lanes_(nest.maps_lanes()),
      first_reduced_(nest.rank() - std::popcount(nest.axes_with(Role::Reduce))) {
  for (ExprId id = 0; id < std::ssize(nest.exprs); ++id) {
    const Expr& expr = nest.exprs[id];
    if (expr.kind == Expr::Kind::Reduce ||
        (expr.is_load() && nest.accesses[expr.value].is_transposed)) {
      llvm::Type* type = evaluator.memory_type(expr.dtype, maps_lanes_ ? schedule_.lanes : 1);
      tiled_.push_back({id, type, evaluator.stack_slots(type, schedule_.rows * schedule_.vectors),
                        expr.args[0]});
    }
  }
  if (tiled_.size() == 1 && nest.has_reduction()) peel_guards(tiled_[0]);
  if (schedule_.looks_ahead && nest.has_reduction()) {
    constexpr int64_t kBurstBytes = 8 * kCacheLine;
    lookahead_ = evaluator.stack_slots(builder.getInt64Ty(), 1);
    builder.CreateStore(evaluator.word(FrameLayout::lookahead_address()), lookahead_);
    Value* step = builder.CreateBinaryIntrinsic(
        llvm::Intrinsic::smax, evaluator.word(FrameLayout::lookahead_step()), evaluator.number(1));
    steps_between_bursts_ = builder.CreateAdd(
        builder.CreateUDiv(evaluator.number(kBurstBytes), step), evaluator.number(1));
  }
}

void RegisterTile::peel_guards(Tiled& sum) {
  if (nest_.exprs[sum.id].op != Op::Add || vector_axis_ == kNone) return;
  const std::vector<AxisSet> varies = nest_.variation();
  const AxisSet within_tile = nest_.axes_with(Loop::Row) | only(vector_axis_);
  while (true) {
    const Expr& term = nest_.exprs[sum.term];
    if (term.kind != Expr::Kind::Apply || term.op != Op::Select) return;
    const auto [condition, value, otherwise] = term.args;
    if ((varies[condition] & within_tile) || nest_.exprs[otherwise] != Expr{.dtype = term.dtype}) {
      return;
    }
    guards_.emplace_back(condition, varies[condition]);
    sum.term = value;
  }
}

void RegisterTile::fill(const Scope& scope, Value* first_row, Value* rows) {
  if (tiled_.empty()) return;
  if (!nest_.has_reduction()) return transpose_tile(rows_.at(scope, first_row, 1));
  if (2 * std::ssize(tiled_) * schedule_.rows * schedule_.vectors > target_.vector_registers) {
    vacate_vector_registers();
  }
  reduce_tile(scope, first_row, rows);
}

void RegisterTile::pick_up(Scope& scope, Value* row, Value* vector) {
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

void RegisterTile::set_down(const Tiled& tiled, Cell cell, Value* value) {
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
      for (int row = 0; row < lanes; ++row) set_down(tiled, {row, vector}, square[row]);
    }
  }
}

// Tiles at the edges get smaller loops of their own, so that little work is wasted on them.
void RegisterTile::reduce_tile(const Scope& scope, Value* first_row, Value* rows) {
  const auto run = [&](Shape shape) { reduce(rows_.at(scope, first_row, shape.rows), shape); };
  const auto by_rows = [&](auto& self, int count) -> void {
    const int fewer = count - std::max(2, schedule_.rows / 3);
    if (fewer < 1 || !maps_lanes_) return run({count, schedule_.vectors});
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
void RegisterTile::vacate_vector_registers() {
  std::string clobbers;
  for (int index = 0; index < target_.vector_registers; ++index) {
    clobbers += (index > 0 ? ",~{" : "~{") + std::string(target_.is_x86() ? "xmm" : "v") +
                std::to_string(index) + "}";
  }
  builder_.CreateCall(llvm::InlineAsm::get(llvm::FunctionType::get(builder_.getVoidTy(), false), "",
                                           clobbers, true));
}

// The epilogue visits a short run of many rows, which no hardware prefetcher foresees.
void RegisterTile::prefetch_for_epilogue(const Scope& scope, Shape shape) {
  if (!maps_lanes_ || !rows_.exists()) return;
  for (int index = 0; index < std::ssize(nest_.accesses); ++index) {
    const Access& access = nest_.accesses[index];
    if (access.array == kNone || access.strides[vector_axis_] != 1 ||
        !(access.axes() & nest_.axes_with(Loop::Row)) ||
        (access.axes() & nest_.axes_with(Role::Reduce))) {
      continue;
    }
    const int64_t bytes = int64_t{shape.vectors} * schedule_.lanes * size_of(access.dtype);
    for (Value* row : scope.addresses[index]) {
      for (int64_t last = bytes - 1; last >= 0; last -= kCacheLine) {
        evaluator_.prefetch(builder_.CreatePtrAdd(row, evaluator_.number(last)), access.is_write,
                            1);
      }
    }
  }
}

Carried RegisterTile::accumulated(Scope scope, Shape shape) {
  prefetch_for_epilogue(scope, shape);
  Carried sums;
  for (const Tiled& tiled : tiled_) {
    Value* identity = evaluator_.literal(nest_.exprs[tiled.id].dtype, nest_.exprs[tiled.id].value);
    if (vector_axis_ != kNone) identity = builder_.CreateVectorSplat(schedule_.lanes, identity);
    sums.append(shape.rows * shape.vectors, identity);
  }
  guarded_loops(scope, first_reduced_, 0, shape, sums);
  return sums;
}

void RegisterTile::reduce_whole(const Scope& scope, Value* first_row,
                                llvm::function_ref<void(Scope&)> finish_row) {
  const Shape shape{schedule_.rows, schedule_.vectors};
  vacate_vector_registers();
  Carried sums = accumulated(rows_.at(scope, first_row, shape.rows), shape);
  for (int row = 0; row < shape.rows; ++row) {
    Scope inner = rows_.at(scope, builder_.CreateAdd(first_row, evaluator_.number(row)), 1);
    inner.lanes = schedule_.columns();
    for (size_t index = 0; index < tiled_.size(); ++index) {
      const llvm::ArrayRef<Value*> vectors(&accumulator(sums, shape, index, {row, 0}),
                                           shape.vectors);
      evaluator_.define(inner, tiled_[index].id, {}, llvm::concatenateVectors(builder_, vectors));
    }
    finish_row(inner);
  }
}

void RegisterTile::reduce(Scope scope, Shape shape) {
  Carried sums = accumulated(std::move(scope), shape);
  for (size_t index = 0; index < tiled_.size(); ++index) {
    for (int row = 0; row < shape.rows; ++row) {
      const llvm::ArrayRef<Value*> vectors(&accumulator(sums, shape, index, {row, 0}),
                                           shape.vectors);
      if (!maps_lanes_) {
        set_down(tiled_[index], {row, 0},
                 evaluator_.to_memory(fold_lanes(nest_.exprs[tiled_[index].id], vectors)));
        continue;
      }
      for (int vector = 0; vector < shape.vectors; ++vector) {
        set_down(tiled_[index], {row, vector}, evaluator_.to_memory(vectors[vector]));
      }
    }
  }
}

Value* RegisterTile::fold_lanes(const Expr& reduction, llvm::ArrayRef<Value*> vectors) {
  const auto fold = [&](Value* a, Value* b) {
    return evaluator_.apply(reduction.op, reduction.dtype, {a, b});
  };
  Carried parts(vectors);
  for (size_t count = parts.size() / 2; count > 0; count /= 2) {
    for (size_t index = 0; index < count; ++index)
      parts[index] = fold(parts[index], parts[index + count]);
  }
  Value* total = parts[0];
  if (vector_axis_ == kNone) return total;
  llvm::SmallVector<int, 16> lanes(schedule_.lanes);
  std::iota(lanes.begin(), lanes.end(), 0);
  for (int count = schedule_.lanes / 2; count > 1; count /= 2) {
    total = fold(builder_.CreateShuffleVector(total, llvm::ArrayRef(lanes).slice(0, count)),
                 builder_.CreateShuffleVector(total, llvm::ArrayRef(lanes).slice(count, count)));
  }
  return fold(builder_.CreateExtractElement(total, uint64_t{0}),
              builder_.CreateExtractElement(total, 1));
}

void RegisterTile::guarded_loops(Scope& scope, int axis, size_t guards_passed, Shape shape,
                                 Carried& sums) {
  const AxisSet unbound = nest_.axes_with(Role::Reduce) & ~scope.bound;
  if (guards_passed == guards_.size() || (guards_[guards_passed].second & unbound)) {
    return reduction_loops(scope, axis, guards_passed, shape, sums);
  }
  Value* holds = evaluator_.evaluate(scope, guards_[guards_passed].first, {});
  emit_if(builder_, holds, sums, [&] {
    Scope inner = scope;
    guarded_loops(inner, axis, guards_passed + 1, shape, sums);
  });
}

void RegisterTile::reduction_loops(Scope& scope, int axis, size_t guards_passed, Shape shape,
                                   Carried& sums) {
  if (axis == nest_.rank()) return accumulate(scope, shape, shape.vectors, sums);
  evaluator_.hoist(scope, shape, inside_);
  const auto at = [&](Value* coordinate) {
    Scope inner = scope;
    evaluator_.advance(inner, axis, coordinate);
    return inner;
  };
  if (axis != vector_axis_) {
    const auto body = [&](Value* coordinate) {
      Scope inner = at(coordinate);
      guarded_loops(inner, axis + 1, guards_passed, shape, sums);
    };
    if (lookahead_ == nullptr || axis + 1 < nest_.rank()) {
      return emit_loop(builder_, evaluator_.begin(axis), evaluator_.end(axis), 1, body, &sums);
    }
    const auto stretch = [&](Value* first) {
      Value* last =
          evaluator_.lesser(builder_.CreateAdd(first, steps_between_bursts_), evaluator_.end(axis));
      look_ahead(builder_.CreateSub(last, first));
      emit_loop(builder_, first, last, 1, body, &sums);
    };
    return emit_loop(builder_, evaluator_.begin(axis), evaluator_.end(axis), steps_between_bursts_,
                     stretch, &sums);
  }
  Value* left_over =
      builder_.CreateURem(builder_.CreateSub(evaluator_.end(axis), evaluator_.begin(axis)),
                          evaluator_.number(schedule_.columns()));
  Value* middle = builder_.CreateSub(evaluator_.end(axis), left_over);
  const auto whole = [&](Value* coordinate) {
    Scope inner = at(coordinate);
    inner.is_unzipped = is_better_unzipped(nest_, inside_);
    accumulate(inner, shape, shape.vectors, sums);
  };
  const auto rest = [&](Value* coordinate) {
    Scope inner = at(coordinate);
    inner.live = builder_.CreateSub(evaluator_.end(axis), coordinate);
    accumulate(inner, shape, 1, sums);
  };
  emit_loop(builder_, evaluator_.begin(axis), middle, schedule_.columns(), whole, &sums, true);
  emit_loop(builder_, middle, evaluator_.end(axis), schedule_.lanes, rest, &sums, true);
}

// Each line is asked for just once: on some processors a second prefetch waits for the first.
void RegisterTile::look_ahead(Value* steps) {
  Value* from = builder_.CreateLoad(builder_.getInt64Ty(), lookahead_);
  Value* to = builder_.CreateAdd(
      from, builder_.CreateMul(steps, evaluator_.word(FrameLayout::lookahead_step())));
  builder_.CreateStore(to, lookahead_);
  const auto fetch = [&](Value* line) {
    evaluator_.prefetch(builder_.CreateIntToPtr(line, builder_.getPtrTy()), false, 2);
  };
  emit_loop(builder_, builder_.CreateOr(from, kCacheLine - 1), to, kCacheLine, fetch, nullptr,
            true);
}

void RegisterTile::accumulate(Scope& scope, Shape shape, int vectors, Carried& sums) {
  Value* mask = !maps_lanes_ && scope.live != nullptr ? evaluator_.live_lanes(scope) : nullptr;
  for (int row = 0; row < shape.rows; ++row) {
    for (int vector = 0; vector < vectors; ++vector) {
      const auto value = [&](ExprId id) {
        return evaluator_.evaluate_vector(scope, id, {row, vector});
      };
      for (size_t index = 0; index < tiled_.size(); ++index) {
        const Expr& reduction = nest_.exprs[tiled_[index].id];
        const Expr& term = nest_.exprs[tiled_[index].term];
        Value*& sum = accumulator(sums, shape, index, {row, vector});
        const bool is_fused = reduction.op == Op::Add && is_float(term.dtype) &&
                              term.kind == Expr::Kind::Apply && term.op == Op::Mul;
        Value* next =
            is_fused ? evaluator_.apply(Op::MulAdd, term.dtype,
                                        {value(term.args[0]), value(term.args[1]), sum})
                     : evaluator_.apply(reduction.op, term.dtype, {sum, value(tiled_[index].term)});
        sum = mask == nullptr ? next : builder_.CreateSelect(mask, next, sum);
      }
    }
  }
}

}  // namespace quickmatch::cpu
