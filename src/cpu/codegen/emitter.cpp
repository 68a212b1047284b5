// The generated code has this outline:
//
//   for each Plain axis:
//     for each strip of rows, for each panel of columns (or the other way round):
//       fill the register tile
//       for each row: compute and store whole vectors, or what is left of them
#include "cpu/codegen/emitter.h"

#include <algorithm>

#include "cpu/codegen/register_tile.h"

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
    const auto each_panel = [&](Value* first, Value* last,
                                llvm::function_ref<void(const Scope&)> body) {
      emit_loop(builder_, first, last, schedule_.columns(), [&](Value* column) {
        Scope inner = scope;
        evaluator_.advance(inner, vector_axis_, column);
        inner.live = builder_.CreateSub(evaluator_.end(vector_axis_), column);
        body(inner);
      });
    };
    const auto strips_then_panels = [&](Value* first, Value* last) {
      rows_.each_strip([&](Value* row) {
        each_panel(first, last, [&](const Scope& inner) { tile(inner, row); });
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
      each_panel(
          evaluator_.begin(vector_axis_), evaluator_.end(vector_axis_),
          [&](const Scope& inner) { rows_.each_strip([&](Value* row) { tile(inner, row); }); });
    } else {
      strips_then_panels(evaluator_.begin(vector_axis_), evaluator_.end(vector_axis_));
    }
  }

  // Whether spilling the register tile would cost about as much as the epilogue itself.
  bool has_light_epilogue() const {
    constexpr int kLightCost = 24;
    int cost = 0;
    for (const Expr& expr : nest_.exprs)
      cost += expr.kind == Expr::Kind::Apply ? info(expr.op).cost : 0;
    return nest_.has_reduction() && maps_lanes_ && rows_.exists() && schedule_.vectors > 1 &&
           nest_.stores.size() == 1 && cost <= kLightCost;
  }

  void tile(const Scope& scope, Value* first_row) {
    if (!has_light_epilogue()) return any_tile(scope, first_row);
    Value* is_whole = builder_.CreateAnd(
        builder_.CreateICmpEQ(rows_.rows_in_strip(first_row), evaluator_.number(schedule_.rows)),
        builder_.CreateICmpSGE(scope.live, evaluator_.number(schedule_.columns())));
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
    emit_branch(
        builder_, builder_.CreateICmpSGE(scope.live, evaluator_.number(schedule_.columns())), whole,
        [&] {
          emit_loop(builder_, evaluator_.number(0), scope.live, schedule_.lanes, one_by_one);
        });
  }

  void finish_row(Scope& scope, Value* row, Value* vector, bool is_partial) {
    tile_.reload(scope, row, vector);
    store_row(scope, is_partial);
  }

  // All loads come before any store, which is what lets an array be updated in place.
  void store_row(Scope& scope, bool is_partial) {
    llvm::SmallVector<std::pair<const Store*, Value*>, 4> results;
    for (const Store& store : nest_.stores) {
      if (store.is_partial != is_partial) continue;
      results.emplace_back(&store, maps_lanes_ ? evaluator_.evaluate_vector(scope, store.value, {})
                                               : evaluator_.evaluate(scope, store.value, {}));
    }
    for (const auto& [store, value] : results) evaluator_.store(scope, *store, value);
  }

  const Nest& nest_;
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
