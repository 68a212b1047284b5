// Inlines IR nodes into a nest's scalar expressions and affine accesses.
#pragma once

#include <optional>
#include <variant>
#include <vector>

#include "cpu/ir/nest.h"
#include "ir/graph.h"

namespace quickmatch::cpu {

// Where a stored node is: `layout` takes its elements, in row-major order, to places in `array`.
struct Placement {
  ArrayId array = kNone;
  Window layout;
};

// The constant that a Reduce starts from, as Expr::value holds it.
int64_t identity_bits(const Node& reduce);

// An index is a Window over the nest's axes that gives a node's elements in row-major order.
// Indices stay affine: there is no division and no mask. Where a view cannot be composed with one,
// the reader notes an obstacle, and its caller removes that and starts the nest again.
class ExpressionReader {
 public:
  struct NeedsRowMajorCopy {
    NodeId node;
  };
  using Obstacle = std::variant<Split, NeedsRowMajorCopy>;

  // The data-dependent part of a Gather's or Scatter's access, and the axes that never collide.
  struct IndexedAccess {
    Access access;
    ExprId indirect = kNone;
    AxisSet disjoint = 0;
  };

  ExpressionReader(const Graph& graph, const std::vector<Placement>& placements)
      : graph_(graph), placements_(placements), memo_(graph.size()) {}

  void start(Nest& nest);
  ExprId read(NodeId id, const Window& index) { return read(id, index, next_context_++); }
  // The access to `table`, whose layout has the table's own shape, that a Gather or Scatter
  // selects. `index` is over the Gather's result or the Scatter's updates.
  IndexedAccess select(NodeId id, const Placement& table, const Window& index);
  const std::optional<Obstacle>& obstacle() const { return obstacle_; }

  // Where the node's elements are, if it is stored or is a view of a stored node. The layout has
  // the node's own shape.
  std::optional<Placement> locate(NodeId id) const;

 private:
  // Indices that are known to be equal share a context, which stands for them in the memo.
  ExprId read(NodeId id, const Window& index, int64_t context);
  ExprId compute(NodeId id, const Window& index, int64_t context);
  ExprId unrolled_reduction(NodeId id, const Window& index);
  ExprId gathered(NodeId id, const Window& index);
  std::optional<Window> through(const Window& view, const Window& index, NodeId blame);

  const Graph& graph_;
  const std::vector<Placement>& placements_;
  std::vector<std::pair<int64_t, ExprId>> memo_;
  Nest* nest_ = nullptr;
  Window origin_;  // the index of every scalar
  int64_t scalar_context_ = 0;
  int64_t next_context_ = 1;
  std::optional<Obstacle> obstacle_;
};

}  // namespace quickmatch::cpu
