// A computation graph: a list of nodes in which operands come before their users.
#pragma once

#include <bit>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "ir/op.h"
#include "ir/type.h"
#include "ir/window.h"
#include "support/allocator.h"

namespace quickmatch {

using NodeId = int32_t;
inline constexpr NodeId kNoNode = -1;

struct Node {
  Op op = Op::Constant;
  Type type;
  ShortVector<NodeId, 4> operands;
  Dims ints;            // the attributes, as op.h describes them
  int32_t origin = -1;  // which of the front end's calls this node came from

  Window window(DimsRef shape) const {
    return {Dims(shape), Dims(DimsRef(ints).drop_front()), ints[0]};
  }
  Combiner combiner() const { return static_cast<Combiner>(ints[0]); }
  // The value of a Constant.
  double number() const {
    if (type.dtype == DType::U64) return static_cast<double>(static_cast<uint64_t>(ints[0]));
    return is_float(type.dtype) ? std::bit_cast<double>(ints[0]) : static_cast<double>(ints[0]);
  }
};

class Graph;

// A function that runs on the host in the middle of a graph, such as one of PyTorch's kernels.
struct HostCall {
  struct Result {
    Type type;
    // If set, the function leaves this result in that operand's memory, which is then its own.
    int updated_operand = -1;
  };
  // Operands are dense and row-major. One that owns its memory stays unchanged for as long as it is
  // held, and any other is valid only during the call. The function sets each result that does not
  // update an operand to dense memory that nothing else writes. It may throw.
  using Function = std::function<void(std::span<const HostMemory> operands,
                                      std::span<const int64_t> scalars, std::span<HostMemory>)>;

  std::string name;
  std::vector<Result> results;
  bool has_effects = false;
  Function run;
  bool runs_once = false;  // once it has run, the graph must not be abandoned for a signal

  // Set if the function is a loop that a backend may run by itself. For as long as the first
  // operand is true, the outputs of this graph replace the operands that the results update. Its
  // parameter i has the bytes of operand i, and its scalars count from `first_scalar`.
  std::shared_ptr<const Graph> loop_body;
  int64_t first_scalar = 0;
};

// What a graph asks of its arithmetic, beyond its nodes.
struct Numerics {
  bool is_reproducible = false;     // the same bits on any number of threads
  bool allows_tf32 = false;         // a float32 Dot may round its operands to ten bits
  bool convolves_directly = false;  // no transform, such as Winograd's, may stand in for the sum
};

// Nodes with effects run in the order in which they stand, and are never removed or merged.
class Graph {
 public:
  // Appends a node as it is. builder.h has the checked and convenient way.
  NodeId add(Node node) {
    nodes_.push_back(std::move(node));
    return size() - 1;
  }
  // Drops the nodes from `count` on.
  void truncate(NodeId count) { nodes_.erase(nodes_.begin() + count, nodes_.end()); }
  int64_t add_host_call(std::shared_ptr<const HostCall> call) {
    host_calls_.push_back(std::move(call));
    return static_cast<int64_t>(host_calls_.size()) - 1;
  }

  NodeId size() const { return static_cast<NodeId>(nodes_.size()); }
  const Node& operator[](NodeId id) const { return nodes_[id]; }
  Node& operator[](NodeId id) { return nodes_[id]; }
  const std::shared_ptr<const HostCall>& host_call(int64_t index) const {
    return host_calls_[index];
  }
  int64_t host_call_count() const { return static_cast<int64_t>(host_calls_.size()); }
  bool has_effects(NodeId id) const {
    const Node& node = nodes_[id];
    return node.op == Op::Check || (node.op == Op::Call && host_call(node.ints[0])->has_effects);
  }

  // A graph with no nodes that knows the same host calls: where a rewrite starts.
  Graph without_nodes() const {
    Graph graph;
    graph.host_calls_ = host_calls_;
    graph.numerics = numerics;
    graph.may_be_declined = may_be_declined;
    graph.nodes_.reserve(2 * nodes_.size());
    return graph;
  }

  std::vector<NodeId> outputs;
  Numerics numerics;
  bool may_be_declined = false;  // by a backend that would be slow to compile it
  int32_t current_origin = -1;   // the builder stamps this on each node that it adds

 private:
  std::vector<Node> nodes_;
  std::vector<std::shared_ptr<const HostCall>> host_calls_;
};

}  // namespace quickmatch
