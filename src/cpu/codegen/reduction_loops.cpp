#include "cpu/codegen/reduction_loops.h"

#include <algorithm>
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

ReductionLoops::ReductionLoops(const Nest& nest, const Target& target, llvm::IRBuilder<>& builder,
                               Evaluator& evaluator)
    : nest_(nest),
      schedule_(nest.schedule),
      builder_(builder),
      evaluator_(evaluator),
      inside_(nest.inside_reduction()),
      vector_axis_(nest.vector_axis()),
      last_loop_(nest.rank() - 1 - std::popcount(nest.unrolled_axes())),
      dot_sum_(match_dot_sum(nest)),
      dot_step_(builder, target, nest.schedule.dot) {
  for (ExprId id = 0; id < std::ssize(nest.exprs); ++id) {
    const Expr& expr = nest.exprs[id];
    if (expr.kind == Expr::Kind::Reduce) reductions_.push_back({id, expr.args[0]});
  }
  if (reductions_.size() == 1) peel_guards(reductions_[0]);
  if (dot_sum_ && (dot_sum_->scale != kNone || (schedule_.dot && schedule_.dot->needs_nibbles()))) {
    partial_axis_ = nest.rank() - std::popcount(nest.unrolled_axes() | nest.axes_with(Loop::Block));
    reductions_[0].term = dot_sum_->term;
    inside_ = nest.inputs_of(dot_sum_->term);
  }
  if (schedule_.stream_distance > 0) {
    streamed_ = dot_sum_ ? largest_load(nest, dot_sum_->b) : match_streamed_matmul(nest)->operand;
  }
  if (schedule_.stream_distance > 0 && !dot_sum_ && nest.maps_lanes() &&
      !nest.is_indirect(streamed_)) {
    cursor_ = evaluator.stack_slots(builder.getInt64Ty(), 1);
    builder.CreateStore(evaluator.number(0), cursor_);
  }
  if (schedule_.prefetches && nest.has_reduction() && !schedule_.uses_matrix_unit()) {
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
  if (partial_axis_ == kNone) finish_dots(sums);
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
    return axis == partial_axis_ ? partial_sum(scope, axis, sums)
                                 : loops(scope, axis, guards_passed, sums);
  }
  Value* holds = evaluator_.evaluate(scope, guards_[guards_passed].first, {});
  emit_if(builder_, holds, sums.values, [&] {
    Scope inner = scope;
    guarded_loops(inner, axis, guards_passed + 1, sums);
  });
}

void ReductionLoops::partial_sum(Scope& scope, int axis, Accumulators& sums) {
  const DType narrow = nest_.exprs[dot_sum_->term].dtype;
  const DType wide = nest_.exprs[dot_sum_->sum].dtype;
  Accumulators partial{sums.shape};
  partial.values.assign(sums.values.size(), llvm::Constant::getNullValue(
                                                evaluator_.memory_type(narrow, schedule_.lanes)));
  Scope inner = scope;
  loops(inner, axis, 0, partial);
  finish_dots(partial);
  for (int row = 0; row < sums.shape.rows; ++row) {
    for (int vector = 0; vector < sums.shape.vectors; ++vector) {
      Value* part = evaluator_.convert(partial.at(0, {row, vector}), narrow, wide);
      Value*& sum = sums.at(0, {row, vector});
      if (dot_sum_->scale == kNone) {
        sum = evaluator_.apply(Op::Add, wide, {sum, part});
      } else {
        sum = multiply_add(part, evaluator_.evaluate_vector(scope, dot_sum_->scale, {row, vector}),
                           sum, wide);
      }
    }
  }
}

void ReductionLoops::loops(Scope& scope, int axis, size_t guards_passed, Accumulators& sums) {
  if (axis == nest_.rank()) return accumulate(scope, sums.shape.vectors, sums);
  if (nest_.axes[axis].loop == Loop::Word) return accumulate_words(scope, sums);
  evaluator_.hoist(scope, sums.shape, inside_);
  if (axis == vector_axis_) return vector_loop(scope, sums);
  if (axis == last_loop_ && schedule_.taps > 0) return slide(scope, sums);
  if (nest_.axes[axis].loop != Loop::Unrolled) return loop(scope, axis, guards_passed, sums);
  for (int coordinate = 0; coordinate < nest_.axes[axis].extent; ++coordinate) {
    Scope inner = evaluator_.unrolled(scope, axis, coordinate);
    guarded_loops(inner, axis + 1, guards_passed, sums);
  }
}

void ReductionLoops::loop(Scope& scope, int axis, size_t guards_passed, Accumulators& sums) {
  const auto at = [&](Value* coordinate) {
    Scope inner = scope;
    evaluator_.advance(inner, axis, coordinate);
    return inner;
  };
  Value* begin = evaluator_.begin(axis);
  Value* end = evaluator_.end(axis);
  if (axis == last_loop_ && schedule_.dot && schedule_.dot->side() == 2) {
    const auto two_words = [&](Value* coordinate) {
      const Scope first = at(coordinate);
      std::array<Scope, 2> words = {first, first};
      evaluator_.advance(words[1], axis, evaluator_.number(1));
      accumulate_2x2(std::move(words), sums);
    };
    return emit_loop(builder_, begin, end, 2, two_words, &sums.values);
  }
  const bool is_streaming = axis == last_loop_ && schedule_.stream_distance > 0;
  Value* next_range = is_streaming && cursor_ != nullptr
                          ? advance_cursor(at(begin), builder_.CreateSub(end, begin), sums.shape)
                          : nullptr;
  const auto body = [&](Value* coordinate) {
    Scope inner = at(coordinate);
    if (next_range != nullptr) {
      const int64_t bytes = step_bytes(sums.shape);
      Value* offset =
          builder_.CreateMul(builder_.CreateSub(coordinate, begin), evaluator_.number(bytes));
      for (int64_t line = 0; line < bytes; line += kCacheLine) {
        evaluator_.prefetch(builder_.CreatePtrAdd(builder_.CreatePtrAdd(next_range, offset),
                                                  evaluator_.number(line)),
                            false, 1);
      }
    } else if (is_streaming) {
      prefetch_stream(inner, sums.shape);
    }
    guarded_loops(inner, axis + 1, guards_passed, sums);
  };
  if (prefetch_ == nullptr || axis != last_loop_) {
    return emit_loop(builder_, begin, end, 1, body, &sums.values);
  }
  const auto stretch = [&](Value* first) {
    Value* last = evaluator_.min(builder_.CreateAdd(first, steps_between_bursts_), end);
    prefetch_burst(builder_.CreateSub(last, first));
    emit_loop(builder_, first, last, 1, body, &sums.values);
  };
  emit_loop(builder_, begin, end, steps_between_bursts_, stretch, &sums.values);
}

// Each input is loaded once, through the first row's address, and added to every row that sees it.
void ReductionLoops::slide(const Scope& scope, Accumulators& sums) {
  const Expr& term = nest_.exprs[reductions_[0].term];
  const auto at = [&](int tap, ExprId id, int vector) {
    Scope inner = scope;
    evaluator_.advance(inner, last_loop_, evaluator_.number(tap));
    return evaluator_.evaluate_vector(inner, id, {0, vector});
  };
  const int inputs = (sums.shape.rows - 1) * schedule_.taps_per_row + schedule_.taps;
  for (int vector = 0; vector < sums.shape.vectors; ++vector) {
    Carried weights;
    for (int tap = 0; tap < schedule_.taps; ++tap) weights.push_back(at(tap, term.args[1], vector));
    for (int position = 0; position < inputs; ++position) {
      Value* input = at(position, term.args[0], vector);
      for (int row = 0; row < sums.shape.rows; ++row) {
        const int tap = position - row * schedule_.taps_per_row;
        if (tap < 0 || tap >= schedule_.taps) continue;
        Value*& sum = sums.at(0, {row, vector});
        sum = multiply_add(input, weights[tap], sum, term.dtype);
      }
    }
  }
}

void ReductionLoops::vector_loop(Scope& scope, Accumulators& sums) {
  const int axis = vector_axis_;
  const auto at = [&](Value* coordinate) {
    Scope inner = scope;
    evaluator_.advance(inner, axis, coordinate);
    return inner;
  };
  Value* left_over =
      builder_.CreateURem(builder_.CreateSub(evaluator_.end(axis), evaluator_.begin(axis)),
                          evaluator_.number(schedule_.columns()));
  Value* middle = builder_.CreateSub(evaluator_.end(axis), left_over);
  const auto whole = [&](Value* coordinate) {
    Scope inner = at(coordinate);
    if (schedule_.stream_distance > 0) prefetch_stream(inner, sums.shape);
    inner.is_deinterleaved = is_better_deinterleaved(nest_, inside_);
    accumulate(inner, sums.shape.vectors, sums);
  };
  const auto rest = [&](Value* coordinate) {
    Scope inner = at(coordinate);
    inner.live = builder_.CreateSub(evaluator_.end(axis), coordinate);
    inner.masks_loads = true;
    accumulate(inner, 1, sums);
  };
  emit_loop(builder_, evaluator_.begin(axis), middle, schedule_.columns(), whole, &sums.values,
            true);
  emit_loop(builder_, middle, evaluator_.end(axis), schedule_.lanes, rest, &sums.values, true);
}

int64_t ReductionLoops::step_bytes(Shape shape) const {
  return nest_.accesses[streamed_].bytes(int64_t{shape.vectors} * schedule_.lanes);
}

// The passes over one range of a stream, each down a few of its columns, together prefetch the next
// range front to back. Returns where a pass of this many steps starts doing so.
Value* ReductionLoops::advance_cursor(const Scope& scope, Value* steps, Shape shape) {
  Value* here = builder_.CreatePtrToInt(scope.addresses[streamed_][0], builder_.getInt64Ty());
  Value* span = builder_.CreateMul(steps, evaluator_.stride(streamed_, last_loop_));
  Value* cursor = builder_.CreateLoad(builder_.getInt64Ty(), cursor_);
  Value* reach =
      builder_.CreateAdd(builder_.CreateShl(span, 1), evaluator_.number(schedule_.stream_distance));
  Value* is_ahead = builder_.CreateICmpULT(builder_.CreateSub(cursor, here), reach);
  cursor = builder_.CreateSelect(is_ahead, cursor, builder_.CreateAdd(here, span));
  builder_.CreateStore(
      builder_.CreateAdd(cursor, builder_.CreateMul(steps, evaluator_.number(step_bytes(shape)))),
      cursor_);
  return builder_.CreateIntToPtr(cursor, builder_.getPtrTy());
}

// Arithmetic fills the processor's window of instructions, which then cannot run far enough ahead.
void ReductionLoops::prefetch_stream(Scope& scope, Shape shape) {
  const int32_t index = streamed_;
  const Access& access = nest_.accesses[index];
  const auto is_load = [&](const Expr& expr) { return expr.is_load() && expr.value == index; };
  const ExprId indirect = std::ranges::find_if(nest_.exprs, is_load)->args[0];
  const bool has_rows = (nest_.axes_of(index) & nest_.axes_with(Loop::Row)) != 0;
  const int64_t lane_bytes = dot_sum_ ? kWordBits / 8 : size_of(access.dtype);
  for (int row = 0; row < (has_rows ? shape.rows : 1); ++row) {
    const auto& rows = scope.addresses[index];
    Value* first = rows[rows.size() == 1 ? 0 : row];
    if (indirect != kNone) {
      first = builder_.CreateGEP(evaluator_.memory_type(access.dtype, 1), first,
                                 evaluator_.evaluate(scope, indirect, {row, 0}));
    }
    for (int64_t column = 0; column < int64_t{shape.vectors} * schedule_.lanes;
         column += kCacheLine / lane_bytes) {
      Value* line = evaluator_.column_address(first, index, evaluator_.number(column));
      evaluator_.prefetch(builder_.CreatePtrAdd(line, evaluator_.number(schedule_.stream_distance)),
                          false, 1);
    }
  }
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

Value* ReductionLoops::multiply_add(Value* a, Value* b, Value* sum, DType dtype) {
  if (is_float(dtype)) return evaluator_.apply(Op::MulAdd, dtype, {a, b, sum});
  return evaluator_.apply(Op::Add, dtype, {sum, evaluator_.apply(Op::Mul, dtype, {a, b})});
}

void ReductionLoops::accumulate_words(Scope& scope, Accumulators& sums) {
  for (int row = 0; row < sums.shape.rows; ++row) {
    Value* a = builder_.CreateVectorSplat(schedule_.lanes,
                                          evaluator_.evaluate_word(scope, dot_sum_->a, {row, 0}));
    for (int vector = 0; vector < sums.shape.vectors; ++vector) {
      Value*& sum = sums.at(0, {row, vector});
      sum = dot_step_.add(sum, a, evaluator_.evaluate_word(scope, dot_sum_->b, {row, vector}));
    }
  }
}

void ReductionLoops::accumulate_2x2(std::array<Scope, 2> words, Accumulators& sums) {
  for (int row = 0; row < sums.shape.rows; row += 2) {
    std::array<DotStep::Pair, 2> a{};
    for (int index = 0; index < 4; ++index) {
      a[index % 2][index / 2] =
          evaluator_.evaluate_word(words[index % 2], dot_sum_->a, {row + index / 2, 0});
    }
    for (int vector = 0; vector < sums.shape.vectors; ++vector) {
      const auto b = [&](int word) {
        return evaluator_.evaluate_word(words[word], dot_sum_->b, {row, vector});
      };
      DotStep::Pair pair = {sums.at(0, {row, vector}), sums.at(0, {row + 1, vector})};
      dot_step_.add_2x2(pair, a, {b(0), b(1)});
      std::tie(sums.at(0, {row, vector}), sums.at(0, {row + 1, vector})) = std::tuple_cat(pair);
    }
  }
}

void ReductionLoops::finish_dots(Accumulators& sums) {
  if (!schedule_.dot) return;
  for (Value*& sum : sums.values) sum = dot_step_.finish(sum);
  if (schedule_.dot->side() != 2) return;
  for (int row = 0; row < sums.shape.rows; row += 2) {
    for (int vector = 0; vector < sums.shape.vectors; ++vector) {
      DotStep::Pair pair = {sums.at(0, {row, vector}), sums.at(0, {row + 1, vector})};
      dot_step_.finish_2x2(pair);
      std::tie(sums.at(0, {row, vector}), sums.at(0, {row + 1, vector})) = std::tuple_cat(pair);
    }
  }
}

void ReductionLoops::accumulate(Scope& scope, int vectors, Accumulators& sums) {
  Value* mask = !nest_.maps_lanes() && scope.live != nullptr
                    ? evaluator_.live_lanes(scope.live, scope.lanes)
                    : nullptr;
  for (int row = 0; row < sums.shape.rows; ++row) {
    for (int vector = 0; vector < vectors; ++vector) {
      const auto value = [&](ExprId id) {
        return evaluator_.evaluate_vector(scope, id, {row, vector});
      };
      for (size_t index = 0; index < reductions_.size(); ++index) {
        const Expr& reduction = nest_.exprs[reductions_[index].id];
        const Expr& term = nest_.exprs[reductions_[index].term];
        Value*& sum = sums.at(index, {row, vector});
        const bool is_fused = reduction.op == Op::Add && term.kind == Expr::Kind::Apply &&
                              (term.op == Op::Mul || term.op == Op::DotTerm);
        Value* next = nullptr;
        if (is_fused) {
          Value* first = value(term.args[0]);
          next = multiply_add(first, value(term.args[1]), sum, term.dtype);
        } else {
          next = evaluator_.apply(reduction.op, term.dtype, {sum, value(reductions_[index].term)});
        }
        sum = mask == nullptr ? next : builder_.CreateSelect(mask, next, sum);
      }
    }
  }
}

}  // namespace quickmatch::cpu
