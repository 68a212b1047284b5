// The generated code has this outline:
//
//   for each Plain axis:
//     for each strip of rows, for each panel of columns (or the other way round):
//       fill the register tile
//       for each row: compute and store whole vectors, or what is left of them
#include "cpu/codegen/emitter.h"

#include <algorithm>
#include <bit>
#include <map>

#include "cpu/codegen/arithmetic.h"
#include "cpu/codegen/matrix_unit.h"
#include "cpu/codegen/register_tile.h"
#include "cpu/codegen/words.h"

namespace quickmatch::cpu {
namespace {

using llvm::Value;

// Addresses and hoisted values are made for every possible use; this removes those that had none.
void remove_unused(llvm::Function& function) {
  for (bool has_changed = true; std::exchange(has_changed, false);) {
    for (llvm::BasicBlock& block : llvm::reverse(function)) {
      for (llvm::Instruction& instruction : llvm::make_early_inc_range(llvm::reverse(block))) {
        if (!instruction.use_empty() || !instruction.isSafeToRemove() ||
            instruction.mayHaveSideEffects())
          continue;
        instruction.eraseFromParent();
        has_changed = true;
      }
    }
  }
}

class Emitter {
 public:
  Emitter(const Nest& nest, const Target& target, llvm::Function& function)
      : nest_(nest),
        target_(target),
        schedule_(nest.schedule),
        builder_(llvm::BasicBlock::Create(function.getContext(), "", &function)),
        evaluator_(nest, target, builder_, function.getArg(0)),
        rows_(nest, builder_, evaluator_),
        tile_(nest, target, builder_, evaluator_, rows_),
        vector_axis_(nest.vector_axis()),
        maps_lanes_(nest.maps_lanes()) {}

  void emit() {
    Scope scope = evaluator_.entry_scope();
    rows_.prepare();
    plain_loops(scope, 0);
    builder_.CreateRetVoid();
  }

 private:
  void plain_loops(Scope& scope, int axis) {
    const bool is_innermost = axis == nest_.rank() || nest_.axes[axis].role == Role::Reduce;
    if (!is_innermost) evaluator_.hoist(scope, {1, 1});
    if (is_innermost || nest_.axes[axis].loop != Loop::Plain) return tile_loops(scope);
    emit_loop(builder_, evaluator_.begin(axis), evaluator_.end(axis), 1, [&](Value* coordinate) {
      Scope inner = scope;
      evaluator_.advance(inner, axis, coordinate);
      plain_loops(inner, axis + 1);
    });
  }

  void tile_loops(const Scope& scope) {
    if (!maps_lanes_) return rows_.each_strip([&](Value* row) { tile(scope, row); });
    if (schedule_.uses_matrix_unit()) return pipelined_tiles(scope);
    each_tile([&](Value* row, Value* column) { tile(at_column(scope, column), row); });
  }

  Scope at_column(Scope scope, Value* column) {
    evaluator_.advance(scope, vector_axis_, column);
    scope.live = builder_.CreateSub(evaluator_.end(vector_axis_), column);
    return scope;
  }

  void each_tile(llvm::function_ref<void(Value* first_row, Value* column)> body) {
    const auto strips_then_panels = [&](Value* first, Value* last) {
      rows_.each_strip([&](Value* row) {
        emit_loop(builder_, first, last, schedule_.columns(),
                  [&](Value* column) { body(row, column); });
      });
    };
    if (nest_.has_reduction() && rows_.exists()) {
      // A matmul's best order depends on its sizes, so one loop nest serves both orders.
      Value* run = evaluator_.word(FrameLayout::column_run());
      emit_loop(builder_, evaluator_.begin(vector_axis_), evaluator_.end(vector_axis_), run,
                [&](Value* first) {
                  strips_then_panels(first, evaluator_.min(builder_.CreateAdd(first, run),
                                                           evaluator_.end(vector_axis_)));
                });
    } else if (schedule_.rows_inside) {
      emit_loop(builder_, evaluator_.begin(vector_axis_), evaluator_.end(vector_axis_),
                schedule_.columns(),
                [&](Value* column) { rows_.each_strip([&](Value* row) { body(row, column); }); });
    } else {
      strips_then_panels(evaluator_.begin(vector_axis_), evaluator_.end(vector_axis_));
    }
  }

  // Software pipelining: a tile's epilogue runs a few rows at a time, between the steps in which
  // the matrix unit multiplies the next tile.
  void pipelined_tiles(const Scope& scope) {
    enum Field : uint8_t { FirstRow, Column, NextRow, Rows, kFields };  // of the deferred tile
    Value* deferred = evaluator_.stack_slots(builder_.getInt64Ty(), kFields);
    const auto place = [&](Field field) {
      return builder_.CreateConstGEP1_32(builder_.getInt64Ty(), deferred, field);
    };
    const auto get = [&](Field field) {
      return builder_.CreateLoad(builder_.getInt64Ty(), place(field));
    };
    const auto set = [&](Field field, Value* value) { builder_.CreateStore(value, place(field)); };
    for (const Field field : {FirstRow, Column, NextRow, Rows}) set(field, evaluator_.number(0));

    MatrixUnit unit(nest_, target_, builder_, evaluator_, rows_);
    Value* columns = evaluator_.number(schedule_.columns());
    Value* rows_per_step =
        evaluator_.divide_up(evaluator_.number(schedule_.rows), unit.step_count());
    // Heavy rows in a run would fill the processor's window, and leave the unit idle meanwhile.
    const int parts = has_light_epilogue() ? 1 : MatrixUnit::kDotsPerStep;
    const auto finish_some_rows = [&](int dot) {
      const int later_parts = MatrixUnit::kDotsPerStep - 1 - dot;
      if (later_parts >= parts) return;
      Value* count =
          builder_.CreateUDiv(builder_.CreateAdd(rows_per_step, evaluator_.number(later_parts)),
                              evaluator_.number(parts));
      Scope tile = at_column(scope, get(Column));
      tile.live = nullptr;
      tile.lanes = schedule_.columns();
      Value* first_row = get(FirstRow);
      Value* begin = get(NextRow);
      Value* end = evaluator_.min(builder_.CreateAdd(begin, count), get(Rows));
      set(NextRow, end);
      const auto finish = [&](Value* row) {
        Scope inner = rows_.at(tile, builder_.CreateAdd(first_row, row), 1);
        finish_row(inner, row, evaluator_.number(0), false);
        evaluator_.advance(inner, vector_axis_, columns);
        tile_.prefetch_for_epilogue(inner, schedule_.vectors);
      };
      emit_loop(builder_, begin, end, 1, finish, nullptr, true);
    };
    each_tile([&](Value* first_row, Value* column) {
      const Scope tile = at_column(scope, column);
      unit.multiply(tile, first_row, tile_.spilled_sums(), finish_some_rows);
      Value* rows = rows_.rows_in_strip(first_row);
      Value* is_last_strip = builder_.CreateICmpEQ(
          builder_.CreateAdd(rows_.strip_of(first_row), evaluator_.number(1)), rows_.strip_count());
      Value* is_whole_and_followed = builder_.CreateICmpSGE(
          tile.live,
          builder_.CreateAdd(columns, builder_.CreateZExt(is_last_strip, columns->getType())));
      Value* is_final = builder_.CreateIsNotNull(evaluator_.word(FrameLayout::is_last_range()));
      const auto defer = [&] {
        set(FirstRow, first_row);
        set(Column, column);
        set(NextRow, evaluator_.number(0));
        set(Rows, rows);
      };
      emit_branch(builder_, builder_.CreateAnd(is_whole_and_followed, is_final), defer,
                  [&] { finish_range(tile, first_row, rows); });
    });
  }

  // Whether spilling the register tile would cost about as much as the epilogue itself.
  bool has_light_epilogue() const {
    constexpr int kLightCost = 24;
    int cost = 0;
    for (const Expr& expr : nest_.exprs)
      cost += expr.kind == Expr::Kind::Apply ? info(expr.op).cost : 0;
    // A second copy of a loop with unrolled weights would cost compile time and gain little.
    if (nest_.axes_with(Loop::Unrolled) != 0) return false;
    // Likewise for short sums along the lanes, unless they must keep up with a stream.
    return nest_.has_reduction() && (maps_lanes_ || schedule_.stream_distance > 0) &&
           rows_.exists() && schedule_.vectors > 1 && nest_.stores.size() == 1 &&
           cost <= kLightCost;
  }

  void tile(const Scope& scope, Value* first_row) {
    if (!has_light_epilogue()) return any_tile(scope, first_row);
    Value* is_whole =
        builder_.CreateICmpEQ(rows_.rows_in_strip(first_row), evaluator_.number(schedule_.rows));
    if (maps_lanes_) {
      is_whole = builder_.CreateAnd(
          is_whole, builder_.CreateICmpSGE(scope.live, evaluator_.number(schedule_.columns())));
    }
    const auto whole_tile = [&] {
      Scope full = scope;
      full.live = nullptr;
      full.has_all_rows = true;
      tile_.reduce_whole(full, first_row, [&](Scope& row) { store_row(row, false); });
    };
    emit_branch(builder_, is_whole, whole_tile, [&] { any_tile(scope, first_row); });
  }

  void any_tile(const Scope& scope, Value* first_row) {
    Value* rows = rows_.rows_in_strip(first_row);
    tile_.fill(scope, first_row, rows);
    if (schedule_.prefetches && !nest_.has_reduction() && vector_axis_ > 0) {
      constexpr int64_t kRunsAhead = 6;
      evaluator_.prefetch(evaluator_.moved(scope.addresses[0][0], 0, vector_axis_ - 1,
                                           evaluator_.number(kRunsAhead)),
                          false, 1);
    }
    finish_range(scope, first_row, rows);
  }

  void finish_range(const Scope& scope, Value* first_row, Value* rows) {
    const auto finish = [&](bool is_partial) { finish_tile(scope, first_row, rows, is_partial); };
    if (std::ranges::none_of(nest_.stores, &Store::is_partial)) return finish(false);
    emit_branch(
        builder_, builder_.CreateIsNull(evaluator_.word(FrameLayout::is_last_range())),
        [&] { finish(true); }, [&] { finish(false); });
  }

  void finish_tile(const Scope& scope, Value* first_row, Value* rows, bool is_partial) {
    const auto each_row = [&](const Scope& outer, llvm::function_ref<void(Scope&, Value*)> body) {
      const auto visit = [&](Value* row) {
        Scope inner = rows_.at(outer, builder_.CreateAdd(first_row, row), 1);
        body(inner, row);
      };
      if (!rows_.exists()) return visit(evaluator_.number(0));
      emit_loop(builder_, evaluator_.number(0), rows, 1, visit);
    };
    const auto finish = [&](Scope& inner, Value* row) {
      finish_row(inner, row, evaluator_.number(0), is_partial);
    };
    if (!maps_lanes_ || schedule_.vectors == 1) return each_row(scope, finish);

    // One long vector, which LLVM splits into registers, keeps their chains of work side by side.
    const auto whole = [&] {
      Scope full = scope;
      full.live = nullptr;
      full.lanes = schedule_.columns();
      each_row(full, finish);
    };
    const auto one_by_one = [&](Value* column) {
      Scope rest = scope;
      evaluator_.advance_lanes(rest, column);
      Value* vector = builder_.CreateUDiv(column, evaluator_.number(schedule_.lanes));
      each_row(rest, [&](Scope& inner, Value* row) { finish_row(inner, row, vector, is_partial); });
    };
    emit_branch(builder_,
                builder_.CreateICmpSGE(scope.live, evaluator_.number(schedule_.columns())), whole,
                [&] {
                  // All of a panel is read, so all of it is written.
                  const bool fills_panel = nest_.output().panel_axis == vector_axis_;
                  emit_loop(builder_, evaluator_.number(0),
                            fills_panel ? evaluator_.number(schedule_.columns()) : scope.live,
                            schedule_.lanes, one_by_one);
                });
  }

  void finish_row(Scope& scope, Value* row, Value* vector, bool is_partial) {
    tile_.reload(scope, row, vector);
    store_row(scope, is_partial);
  }

  // All loads come before any store, which is what lets an array be updated in place.
  void store_row(Scope& scope, bool is_partial) {
    if (nest_.unrolled_axes() & nest_.axes_with(Role::Map)) return store_unrolled(scope);
    llvm::SmallVector<std::pair<const Store*, Value*>, 4> results;
    for (const Store& store : nest_.stores) {
      if (store.is_partial != is_partial) continue;
      results.emplace_back(&store, stored_value(scope, store.value));
    }
    for (const auto& [store, value] : results) evaluator_.store(scope, *store, value);
  }

  Value* stored_value(Scope& scope, ExprId id) {
    if (!maps_lanes_) return evaluator_.evaluate(scope, id, {});
    const Expr& expr = nest_.exprs[id];
    const bool only_narrows =
        expr.kind == Expr::Kind::Apply && expr.op == Op::Convert && expr.dtype == DType::BF16 &&
        nest_.exprs[expr.args[0]].dtype == DType::F32 &&
        std::ranges::none_of(nest_.exprs,
                             [&](const Expr& user) { return llvm::is_contained(user.args, id); });
    if (!only_narrows) return evaluator_.evaluate_vector(scope, id, {});
    return emit_packed_bf16(builder_, target_, evaluator_.evaluate_vector(scope, expr.args[0], {}));
  }

  // A pack with unrolled axes has one store. The fields that it puts in one word are written
  // together.
  void store_unrolled(Scope& scope) {
    const Store& store = nest_.stores[0];
    const Access& access = nest_.output();
    struct Pending {
      Scope scope;
      std::optional<Lanes> value;
    };
    std::map<int64_t, Pending> words;
    const auto visit = [&](auto& self, Scope& at, int axis) -> void {
      const bool is_word = axis < nest_.rank() && nest_.axes[axis].loop == Loop::Word;
      if (axis < nest_.rank() && !is_word) {
        evaluator_.hoist(at, {1, 1});
        for (int coordinate = 0; coordinate < nest_.axes[axis].extent; ++coordinate) {
          Scope inner = evaluator_.unrolled(at, axis, coordinate);
          self(self, inner, axis + 1);
        }
        return;
      }
      const Lanes value(builder_, target_,
                        is_word ? evaluator_.evaluate_word(at, store.value, {})
                                : evaluator_.evaluate_vector(at, store.value, {}));
      const int64_t offset = at.field_offsets[store.access];
      const bool is_field = access.fields > 1 && !is_word;
      Pending& word = words.try_emplace(is_field ? offset / access.fields : std::ssize(words), at)
                          .first->second;
      word.value = is_field
                       ? insert_field(word.value, value,
                                      {static_cast<int>(offset % access.fields), access.bits()})
                       : value;
    };
    visit(visit, scope, std::countr_zero(nest_.unrolled_axes()));
    for (auto& [index, word] : words) evaluator_.store(word.scope, store, word.value->value());
  }

  const Nest& nest_;
  const Target& target_;
  const Schedule& schedule_;
  llvm::IRBuilder<> builder_;
  Evaluator evaluator_;
  RowLoop rows_;
  RegisterTile tile_;
  const int vector_axis_;
  const bool maps_lanes_;
};

}  // namespace

void emit_nest(const Nest& nest, const Target& target, llvm::Function& function) {
  Emitter(nest, target, function).emit();
  remove_unused(function);
}

}  // namespace quickmatch::cpu
