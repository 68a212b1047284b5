#include "cpu/codegen/reduction_loops.h"

#include <bit>

namespace quickmatch::cpu {
namespace {

using llvm::Value;

// A sum may take its terms in any order, and a pair of bfloat16 values is widened fastest in its
// own lane: the even one by a shift, and the odd one by a mask.
bool is_better_deinterleaved(const Nest& nest, const std::vector<bool>& inside) {
  const int reduced = nest.vector_axis();
  const std::vector<AxisSet> varies = nest.variation();
  bool gains = false;
  for (size_t id = 0; id < nest.exprs.size(); ++id) {
    const Expr& expr = nest.exprs[id];
    if (!inside[id] || !expr.has_access() || !(varies[id] & only(reduced))) continue;
    if (!expr.is_load() || nest.accesses[expr.value].strides[reduced] != 1 ||
        (expr.args[0] != kNone && (varies[expr.args[0]] & only(reduced)))) {
      return false;
    }
    gains |= expr.dtype == DType::BF16 &&
             (nest.schedule.rows == 1 || (varies[id] & nest.axes_with(Loop::Row)));
  }
  return gains && nest.schedule.vectors % 2 == 0;
}

}  // namespace

ReductionLoops::ReductionLoops(const Nest& nest, llvm::IRBuilder<>& builder, Evaluator& evaluator)
    : nest_(nest),
      schedule_(nest.schedule),
      builder_(builder),
      evaluator_(evaluator),
      inside_(nest.inside_reduction()),
      vector_axis_(nest.vector_axis()) {
  for (ExprId id = 0; id < std::ssize(nest.exprs); ++id) {
    const Expr& expr = nest.exprs[id];
    if (expr.kind == Expr::Kind::Reduce) reductions_.push_back({id, expr.args[0]});
  }
  if (reductions_.size() == 1) peel_guards(reductions_[0]);
  if (schedule_.prefetches && nest.has_reduction()) {
    constexpr int64_t kBurstBytes = 8 * kCacheLine;
    prefetch_ = evaluator.stack_slots(builder.getInt64Ty(), 1);
    builder.CreateStore(evaluator.word(FrameLayout::prefetch_address()), prefetch_);
    Value* step = builder.CreateBinaryIntrinsic(
        llvm::Intrinsic::smax, evaluator.word(FrameLayout::prefetch_step()), evaluator.number(1));
    steps_between_bursts_ = builder.CreateAdd(
        builder.CreateUDiv(evaluator.number(kBurstBytes), step), evaluator.number(1));
  }
}

Accumulators ReductionLoops::emit(Scope scope, Shape shape) {
  Accumulators sums{shape};
  for (const Reduction& reduction : reductions_) {
    const Expr& expr = nest_.exprs[reduction.id];
    Value* identity = evaluator_.literal(expr.dtype, expr.value);
    if (vector_axis_ != kNone) identity = builder_.CreateVectorSplat(schedule_.lanes, identity);
    sums.values.append(shape.rows * shape.vectors, identity);
  }
  guarded_loops(scope, nest_.rank() - std::popcount(nest_.axes_with(Role::Reduce)), 0, sums);
  return sums;
}

void ReductionLoops::peel_guards(Reduction& sum) {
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

void ReductionLoops::guarded_loops(Scope& scope, int axis, size_t guards_passed,
                                   Accumulators& sums) {
  const AxisSet unbound = nest_.axes_with(Role::Reduce) & ~scope.bound;
  if (guards_passed == guards_.size() || (guards_[guards_passed].second & unbound)) {
    return loops(scope, axis, guards_passed, sums);
  }
  Value* holds = evaluator_.evaluate(scope, guards_[guards_passed].first, {});
  emit_if(builder_, holds, sums.values, [&] {
    Scope inner = scope;
    guarded_loops(inner, axis, guards_passed + 1, sums);
  });
}

void ReductionLoops::loops(Scope& scope, int axis, size_t guards_passed, Accumulators& sums) {
  if (axis == nest_.rank()) return accumulate(scope, sums.shape.vectors, sums);
  evaluator_.hoist(scope, sums.shape, inside_);
  const auto at = [&](Value* coordinate) {
    Scope inner = scope;
    evaluator_.advance(inner, axis, coordinate);
    return inner;
  };
  if (axis != vector_axis_) {
    const auto body = [&](Value* coordinate) {
      Scope inner = at(coordinate);
      guarded_loops(inner, axis + 1, guards_passed, sums);
    };
    if (prefetch_ == nullptr || axis + 1 < nest_.rank()) {
      return emit_loop(builder_, evaluator_.begin(axis), evaluator_.end(axis), 1, body,
                       &sums.values);
    }
    const auto stretch = [&](Value* first) {
      Value* last =
          evaluator_.min(builder_.CreateAdd(first, steps_between_bursts_), evaluator_.end(axis));
      prefetch_burst(builder_.CreateSub(last, first));
      emit_loop(builder_, first, last, 1, body, &sums.values);
    };
    return emit_loop(builder_, evaluator_.begin(axis), evaluator_.end(axis), steps_between_bursts_,
                     stretch, &sums.values);
  }
  Value* left_over =
      builder_.CreateURem(builder_.CreateSub(evaluator_.end(axis), evaluator_.begin(axis)),
                          evaluator_.number(schedule_.columns()));
  Value* middle = builder_.CreateSub(evaluator_.end(axis), left_over);
  const auto whole = [&](Value* coordinate) {
    Scope inner = at(coordinate);
    inner.is_deinterleaved = is_better_deinterleaved(nest_, inside_);
    accumulate(inner, sums.shape.vectors, sums);
  };
  const auto rest = [&](Value* coordinate) {
    Scope inner = at(coordinate);
    inner.live = builder_.CreateSub(evaluator_.end(axis), coordinate);
    accumulate(inner, 1, sums);
  };
  emit_loop(builder_, evaluator_.begin(axis), middle, schedule_.columns(), whole, &sums.values,
            true);
  emit_loop(builder_, middle, evaluator_.end(axis), schedule_.lanes, rest, &sums.values, true);
}

// Each cache line is prefetched just once: on some processors a second prefetch waits for the
// first.
void ReductionLoops::prefetch_burst(Value* steps) {
  Value* from = builder_.CreateLoad(builder_.getInt64Ty(), prefetch_);
  Value* to = builder_.CreateAdd(
      from, builder_.CreateMul(steps, evaluator_.word(FrameLayout::prefetch_step())));
  builder_.CreateStore(to, prefetch_);
  const auto fetch = [&](Value* line) {
    evaluator_.prefetch(builder_.CreateIntToPtr(line, builder_.getPtrTy()), false, 2);
  };
  emit_loop(builder_, builder_.CreateOr(from, kCacheLine - 1), to, kCacheLine, fetch, nullptr,
            true);
}

void ReductionLoops::accumulate(Scope& scope, int vectors, Accumulators& sums) {
  Value* mask =
      !nest_.maps_lanes() && scope.live != nullptr ? evaluator_.live_lanes(scope) : nullptr;
  for (int row = 0; row < sums.shape.rows; ++row) {
    for (int vector = 0; vector < vectors; ++vector) {
      const auto value = [&](ExprId id) {
        return evaluator_.evaluate_vector(scope, id, {row, vector});
      };
      for (size_t index = 0; index < reductions_.size(); ++index) {
        const Expr& reduction = nest_.exprs[reductions_[index].id];
        const Expr& term = nest_.exprs[reductions_[index].term];
        Value*& sum = sums.at(index, {row, vector});
        const bool is_fused = reduction.op == Op::Add && is_float(term.dtype) &&
                              term.kind == Expr::Kind::Apply && term.op == Op::Mul;
        Value* next = is_fused ? evaluator_.apply(Op::MulAdd, term.dtype,
                                                  {value(term.args[0]), value(term.args[1]), sum})
                               : evaluator_.apply(reduction.op, term.dtype,
                                                  {sum, value(reductions_[index].term)});
        sum = mask == nullptr ? next : builder_.CreateSelect(mask, next, sum);
      }
    }
  }
}

}  // namespace quickmatch::cpu
