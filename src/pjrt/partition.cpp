#include "pjrt/partition.h"

#include <llvm/ADT/DenseMap.h>
#include <llvm/ADT/STLExtras.h>

#include <algorithm>
#include <limits>
#include <optional>

#include "ir/builder.h"
#include "pjrt/donation.h"
#include "pjrt/text/loops.h"
#include "pjrt/text/translate.h"
#include "pjrt/text/windows.h"

namespace quickmatch::pjrt {
namespace {

constexpr int kNever = std::numeric_limits<int>::max();
constexpr int kNoSlot = -1;
constexpr int64_t kMaxBookkeepingBytes = int64_t{256} << 10;  // of each value

// Each device task recomputes these, which is cheaper than passing them from task to task.
bool is_recomputed(Op op) {
  return op == Op::Constant || op == Op::Scalar || op == Op::Iota || op == Op::View;
}

// Builds one device task, by copying nodes from the whole graph.
class DeviceTaskBuilder {
 public:
  DeviceTaskBuilder(const Graph& whole, const std::vector<int>& slots)
      : whole_(whole), slots_(slots), graph_(whole.without_nodes()) {
    graph_.may_be_declined = false;
  }

  // A node that already has a slot was computed by an earlier task, and becomes a parameter.
  Value copy(NodeId id) {
    if (const auto found = copies_.find(id); found != copies_.end()) return {graph_, found->second};
    Node node = whole_[id];
    if (node.op == Op::Scalar) {
      scalars_.emplace_back(graph_.size());
    } else if (slots_[id] != kNoSlot && !is_recomputed(node.op)) {
      const bool is_donated = node.op == Op::Parameter && node.ints[1] != 0;
      node = {Op::Parameter, node.type, {}, {std::ssize(task_.inputs), is_donated}};
      task_.inputs.push_back({slots_[id], 0, node.type});
    }
    for (NodeId& operand : node.operands) operand = copy(operand).id();
    return {graph_, copies_[id] = graph_.add(std::move(node))};
  }

  // Returns the value's index among the task's results.
  int add_result(Value value) {
    graph_.outputs.push_back(value.id());
    return static_cast<int>(graph_.outputs.size()) - 1;
  }
  size_t result_count() const { return graph_.outputs.size(); }

  bool is_bookkeeping() const {
    for (NodeId id = 0; id < graph_.size(); ++id) {
      const Type& type = graph_[id].type;
      if (graph_[id].op == Op::Call || graph_[id].op == Op::Shard) return false;
      // A Python number may be a float, though it fills or pads integers.
      if ((is_float(type.dtype) && graph_[id].op != Op::Scalar) ||
          type.bytes() > kMaxBookkeepingBytes)
        return false;
    }
    return true;
  }

  BookkeepingTask finish_for_host(int first_result) && {
    return {std::move(graph_), std::move(task_.inputs), first_result};
  }

  DeviceTask finish(int first_result, bool may_donate) && {
    const std::vector<int64_t> aliases =
        may_donate ? match_donations(graph_) : std::vector<int64_t>();
    std::vector<Type> types;
    for (const Slice& input : task_.inputs) types.push_back(input.type);
    Function main;
    Terms results = translate(graph_, main, add_parameters(main, types));
    for (int index = 0; index < std::ssize(aliases); ++index) {
      if (aliases[index] < 0) continue;
      std::get<form::Parameter>(main.instructions[index].form).aliased_result = aliases[index];
      results[aliases[index]] = reshaped(results[aliases[index]], types[index].shape);
      task_.donated.push_back(index);
    }
    main.finish(results);
    task_.function = std::move(main);
    task_.first_result = first_result;
    return std::move(task_);
  }

 private:
  // Scalars travel in one vector for each type, since a transfer costs the same at any small size.
  // Each becomes a parameter of the graph, whose argument is an element of its vector.
  Terms add_parameters(Function& main, const std::vector<Type>& inputs) {
    Terms arguments = main.add_parameters(inputs);
    std::vector<int64_t> positions;
    for (const NodeId id : scalars_) {
      std::vector<int64_t>& indices = task_.scalars[graph_[id].type.dtype];
      positions.push_back(std::ssize(indices));
      indices.push_back(graph_[id].ints[0]);
    }
    std::map<DType, Term> vectors;
    for (const auto& [dtype, indices] : task_.scalars) {
      vectors[dtype] = main.add_parameters({{dtype, {std::ssize(indices)}}}).front();
    }
    for (size_t index = 0; index < scalars_.size(); ++index) {
      Node& node = graph_[scalars_[index]];
      node = {Op::Parameter, node.type, {}, {std::ssize(arguments), 0}};
      arguments.push_back(read_window(vectors[node.type.dtype], {{}, {}, positions[index]}));
    }
    return arguments;
  }

  const Graph& whole_;
  const std::vector<int>& slots_;
  Graph graph_;
  DeviceTask task_;
  llvm::DenseMap<NodeId, NodeId> copies_;
  std::vector<NodeId> scalars_;
};

class Partitioner {
 public:
  Partitioner(Graph graph, bool has_host_compiler)
      : graph_(std::move(graph)),
        has_host_compiler_(has_host_compiler),
        round_of_(graph_.size(), kNever),
        is_kept_(graph_.size()),
        slots_(graph_.size(), kNoSlot) {}

  Partition run() && {
    form_rounds();
    assign_rounds();
    for (NodeId id = 0; id < graph_.size(); ++id) {
      if (graph_[id].op != Op::Parameter) continue;
      slots_[id] = static_cast<int>(graph_[id].ints[0]);
      partition_.slot_count = partition_.argument_count =
          std::max(partition_.argument_count, slots_[id] + 1);
    }
    for (const Round& round : rounds_) add_round(round);
    for (const NodeId output : graph_.outputs) partition_.outputs.push_back(slice_of(output));
    add_releases();
    return std::move(partition_);
  }

 private:
  // A device task, and the host calls and checks that follow it.
  struct Round {
    std::vector<NodeId> on_device, on_host, results;
  };

  bool is_host_call(const Node& node) const {
    return node.op == Op::Call && loop_body(graph_, node) == nullptr;
  }
  bool is_on_host(const Node& node) const { return is_host_call(node) || node.op == Op::Check; }
  bool is_host_result(NodeId id) const {
    return graph_[id].op == Op::Result && is_host_call(graph_[graph_[id].operands[0]]);
  }
  // These values exist without any work on the device.
  bool is_source(NodeId id) const { return graph_[id].op == Op::Parameter || is_host_result(id); }

  // If the node is a contiguous part of a parameter or of a host call's result: that source node,
  // and the part's offset in bytes.
  std::optional<std::pair<NodeId, int64_t>> as_source_slice(NodeId id) const {
    int64_t offset = 0;
    for (; !is_source(id); id = graph_[id].operands[0]) {
      const Node& node = graph_[id];
      if (node.op == Op::View && node.window(node.type.shape).is_contiguous()) {
        offset += node.ints[0] * size_of(node.type.dtype);
      } else if (node.op != Op::Bitcast || node.type.dtype == DType::Bool) {
        return std::nullopt;
      }
    }
    return std::pair(id, offset);
  }

  bool needs_device(Op user, NodeId id) const { return user == Op::Check || !as_source_slice(id); }

  Slice slice_of(NodeId id) const {
    const auto [source, offset] = as_source_slice(id).value_or(std::pair(id, 0));
    return {slots_[source], offset, graph_[id].type};
  }

  // A round takes host calls and checks in order, until one needs device work on the result of an
  // earlier call of the round. The last round has only a device task.
  void form_rounds() {
    std::vector<NodeId> latest_call(graph_.size(), kNoNode);
    for (NodeId id = 0; id < graph_.size(); ++id) {
      const Node& node = graph_[id];
      for (const NodeId operand : node.operands) {
        latest_call[id] = std::max(latest_call[id], latest_call[operand]);
      }
      if (is_host_result(id)) rounds_[round_of_[node.operands[0]]].results.push_back(id);
      if (!is_on_host(node)) continue;
      const auto must_wait = [&](NodeId operand) {
        return needs_device(node.op, operand) && latest_call[operand] >= rounds_.back().on_host[0];
      };
      if (rounds_.empty() || std::ranges::any_of(node.operands, must_wait)) rounds_.emplace_back();
      rounds_.back().on_host.push_back(id);
      round_of_[id] = static_cast<int>(rounds_.size()) - 1;
      latest_call[id] = id;
    }
    rounds_.emplace_back();
  }

  // Each node is computed in the first round that needs it, and stored if a later round needs it
  // too.
  void assign_rounds() {
    std::vector<int> last_use(graph_.size(), -1);
    const auto use = [&](NodeId id, int first, int last) {
      round_of_[id] = std::min(round_of_[id], first);
      last_use[id] = std::max(last_use[id], last);
    };
    const auto hand_over = [&](NodeId id, int round) {
      if (as_source_slice(id)) return;
      use(id, round, round);
      is_kept_[id] = true;
    };
    for (const NodeId output : graph_.outputs)
      hand_over(output, static_cast<int>(rounds_.size()) - 1);
    for (NodeId id = graph_.size(); id-- > 0;) {
      const Node& node = graph_[id];
      if (is_source(id)) continue;
      // The results of an attention or a loop follow it, and are all computed in one round.
      if (node.op == Op::Result) {
        for (NodeId other = node.operands[0] + 1;
             other < graph_.size() && graph_[other].op == Op::Result; ++other) {
          round_of_[id] = std::min(round_of_[id], round_of_[other]);
        }
      }
      const int round = round_of_[id];
      if (round == kNever) continue;
      for (const NodeId operand : node.operands) {
        if (is_host_call(node)) {
          hand_over(operand, round);
        } else {
          use(operand, round, is_recomputed(node.op) ? last_use[id] : round);
        }
      }
      if (is_on_host(node)) continue;
      if (last_use[id] > round && !is_recomputed(node.op)) is_kept_[id] = true;
      rounds_[round].on_device.push_back(id);
    }
    for (Round& round : rounds_) std::ranges::reverse(round.on_device);
  }

  void add_round(const Round& round) {
    DeviceTaskBuilder builder(graph_, slots_);
    for (const NodeId id : round.on_device) {
      const Value value = builder.copy(id);
      if (is_kept_[id]) slots_[id] = partition_.slot_count + builder.add_result(value);
    }
    // All of the round's checks are read in one transfer.
    std::vector<Value> flags;
    for (const NodeId id : round.on_host) {
      if (graph_[id].op == Op::Check)
        flags.push_back(reshape(builder.copy(graph_[id].operands[0]), {1}));
    }
    Slice flag{kNoSlot, 0, {DType::Bool, {}}};
    if (!flags.empty()) flag.slot = partition_.slot_count + builder.add_result(concat(flags, 0));
    if (builder.result_count() > 0) {
      const int first = take_slots(builder.result_count());
      partition_.tasks.push_back(
          has_host_compiler_ && builder.is_bookkeeping()
              ? Task{std::move(builder).finish_for_host(first)}
              : Task{std::move(builder).finish(first, round.on_host.empty())});
    }

    for (const NodeId id : round.on_host) {
      if (graph_[id].op == Op::Call) slots_[id] = take_slots(callee(id)->results.size());
    }
    for (const NodeId id : round.results) {
      slots_[id] = slots_[graph_[id].operands[0]] + static_cast<int>(graph_[id].ints[0]);
    }
    for (const NodeId id : round.on_host) {
      if (graph_[id].op == Op::Check) {
        partition_.tasks.push_back({CheckTask{flag, graph_[id].origin}});
        ++flag.offset;
        continue;
      }
      HostTask task{callee(id), {}, slots_[id]};
      for (const NodeId operand : graph_[id].operands) task.inputs.push_back(slice_of(operand));
      partition_.tasks.push_back({std::move(task)});
    }
  }

  const std::shared_ptr<const HostCall>& callee(NodeId id) const {
    return graph_.host_call(graph_[id].ints[0]);
  }

  int take_slots(size_t count) {
    return std::exchange(partition_.slot_count, partition_.slot_count + static_cast<int>(count));
  }

  void add_releases() {
    std::vector<bool> is_read_later(partition_.slot_count);
    for (const Slice& output : partition_.outputs) is_read_later[output.slot] = true;
    for (Task& task : llvm::reverse(partition_.tasks)) {
      const auto reads = [](const auto& work) -> Span<Slice> {
        if constexpr (requires { work.inputs; }) return work.inputs;
        return {};
      };
      for (const Slice& read : std::visit(reads, task.work)) {
        if (!is_read_later[read.slot]) task.releases.push_back(read.slot);
        is_read_later[read.slot] = true;
      }
    }
  }

  Graph graph_;
  bool has_host_compiler_;
  Partition partition_;
  std::vector<Round> rounds_;
  std::vector<int> round_of_;
  std::vector<bool> is_kept_;  // the node is a result of its device task
  std::vector<int> slots_;     // for a host call, the slot of its first result
};

}  // namespace

Partition partition_graph(Graph graph, Dialect dialect, bool has_host_compiler) {
  return Partitioner(decompose(std::move(graph), dialect), has_host_compiler).run();
}

}  // namespace quickmatch::pjrt
