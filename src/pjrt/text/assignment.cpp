// Rows join the matching one at a time, each along a shortest augmenting path, as in Jonker and
// Volgenant's method. All matrices of a batch take their steps together, and one that has finished
// a loop is masked until the others have.
#include "pjrt/text/assignment.h"

#include <functional>
#include <limits>

#include "ir/builder.h"

namespace quickmatch::pjrt {
namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();

// The loops' state. Except for the first two, each field is [batch, columns] or [batch, 1].
enum Field : uint8_t {
  Costs,   // f64[batch, rows, columns]
  Row,     // i32[]: the one that is joining
  Price,   // of each column: its dual variable
  Owner,   // of each column: its row, or -1
  Failed,  // the matrix has no solution
  // The rest belong to one row's search.
  Distance,   // of each column from that row
  Previous,   // the column before it on that path, or -1
  Seen,       // its distance is final
  Column,     // where the search stands, or -1 at the start
  Reach,      // that column's distance
  Searching,  // no free column has been reached yet
};

using State = std::vector<Value>;

Value any(Value x) { return reduce(x, Combiner::Max, counting(0, x.rank())); }
Value row_min(Value x) { return reduce(x, Combiner::Min, {1}, true); }
Value columns(Values s) { return iota(s[Owner].graph(), s[Owner].shape(), 1, DType::I32); }

// Each matrix's element of x in its own column, or `otherwise` where that is -1.
Value at(Value x, Value column, Operand otherwise) {
  const Value picked = gather(x, {iota(x.graph(), column.shape(), 0, DType::I32), column});
  return where(column >= 0, picked, otherwise);
}

State start(Graph& graph, Values operands) {
  const Value costs = convert(operands[0], DType::F64);
  const Dims shape{costs.size(0), costs.size(2)};
  const Value is_invalid = reduce(~(costs > -kInfinity), Combiner::Max, {1, 2});
  return {costs, constant(graph, DType::I32, 0), full(graph, {DType::F64, shape}, 0),
          full(graph, {DType::I32, shape}, -1), unsqueeze(is_invalid, 1)};
}

State start_search(Graph& graph, Values s) {
  const Dims shape = s[Owner].shape();
  const Dims each = s[Failed].shape();
  State next = s.vec();
  next.insert(next.end(),
              {full(graph, {DType::F64, shape}, kInfinity), full(graph, {DType::I32, shape}, -1),
               full(graph, {DType::Bool, shape}, 0), full(graph, {DType::I32, each}, -1),
               full(graph, {DType::F64, each}, 0), ~s[Failed]});
  return next;
}

// One step of Dijkstra's search: through the current column's row, and on to the nearest column.
State search(Graph& graph, Values s) {
  const int64_t count = s[Owner].size(1);
  const Value row = reshape(at(s[Owner], s[Column], s[Row]), {s[Owner].size(0)});
  const Value reduced = gather(s[Costs], {iota(graph, row.shape(), 0, DType::I32), row}) - s[Price];
  const Value through = s[Reach] + (reduced - at(reduced, s[Column], 0));
  State next = s.vec();
  next[Seen] = s[Seen] | equal(columns(s), s[Column]);
  const Value is_shorter = s[Searching] & ~next[Seen] & (through < s[Distance]);
  next[Distance] = where(is_shorter, through, s[Distance]);
  next[Previous] = where(is_shorter, s[Column], s[Previous]);

  const Value open = where(next[Seen], kInfinity, next[Distance]);
  const Value nearest = row_min(open);
  // Among equals a free column comes first, since it ends the search.
  const Value rank = where(s[Owner] < 0, columns(s), columns(s) + count);
  const Value chosen = row_min(where(equal(open, nearest), rank, 2 * count - 1));
  const Value moves = s[Searching] & (nearest < kInfinity);
  next[Failed] = s[Failed] | (s[Searching] & ~moves);
  next[Column] = where(moves, chosen % count, s[Column]);
  next[Reach] = where(moves, nearest, s[Reach]);
  next[Searching] = moves & (chosen >= count);
  return next;
}

State update_prices(Graph& /*graph*/, Values s) {
  State next = s.vec();
  next[Price] = where(s[Seen], s[Price] + (s[Distance] - s[Reach]), s[Price]);
  next[Column] = where(s[Failed], -1, s[Column]);
  return next;
}

// One step back along the path: the column takes the row that led to it.
State augment(Graph& /*graph*/, Values s) {
  State next = s.vec();
  next[Column] = at(s[Previous], s[Column], -1);
  next[Owner] = where(equal(columns(s), s[Column]), at(s[Owner], next[Column], s[Row]), s[Owner]);
  return next;
}

State next_row(Graph& /*graph*/, Values s) {
  return {s[Costs], s[Row] + 1, s[Price], s[Owner], s[Failed]};
}

State columns_of_rows(Graph& graph, Values s) {
  const Dims shape = s[Costs].shape();
  const Value owns = equal(unsqueeze(s[Owner], 1), iota(graph, shape, 1, DType::I32));
  const Value column = reduce(where(owns, iota(graph, shape, 2), -1), Combiner::Max, {2});
  return {where(s[Failed], -1, column)};
}

State has_rows_left(Graph& /*graph*/, Values s) { return {s[Row] < s[Costs].size(1)}; }
State is_searching(Graph& /*graph*/, Values s) { return {any(s[Searching])}; }
State is_augmenting(Graph& /*graph*/, Values s) { return {any(s[Column] >= 0)}; }

// Joins the functions above into while loops.
class LoopWriter {
 public:
  explicit LoopWriter(Translate translate) : translate_(translate) {}

  Term solve(Term costs) const {
    const Terms solved = loop(apply(start, {costs}), has_rows_left,
                              [&](const Terms& state) { return add_row(state); });
    return apply(columns_of_rows, solved).front();
  }

 private:
  using Formula = State (*)(Graph&, Values);

  Terms add_row(const Terms& before) const {
    Terms state = loop(apply(start_search, before), is_searching,
                       [&](const Terms& now) { return apply(search, now); });
    state = loop(apply(update_prices, state), is_augmenting,
                 [&](const Terms& now) { return apply(augment, now); });
    return apply(next_row, state);
  }

  // Adds `formula` to the function that the operands belong to.
  Terms apply(Formula formula, const Terms& operands) const {
    Graph graph;
    State values;
    for (const Term operand : operands) {
      values.push_back(parameter(graph, std::ssize(values), operand.type()));
    }
    for (const Value result : formula(graph, values)) graph.outputs.push_back(result.id());
    return translate_(graph, *operands.front().function, operands);
  }

  // while (condition(state)) state = body(state);
  Terms loop(const Terms& state, Formula condition,
             const std::function<Terms(const Terms&)>& body) const {
    std::vector<Type> types;
    for (const Term term : state) types.push_back(term.type());
    const auto test = std::make_shared<Function>();
    test->finish(apply(condition, test->add_parameters(types)));
    const auto iteration = std::make_shared<Function>();
    iteration->finish(body(iteration->add_parameters(types)));
    return results_of(state.front().function->add(form::While{test, iteration}, {}, state), types);
  }

  Translate translate_;
};

}  // namespace

Term solve_assignment(Term costs, Translate translate) {
  return LoopWriter(translate).solve(costs);
}

}  // namespace quickmatch::pjrt
