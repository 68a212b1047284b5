#include "cpu/specialize.h"

#include <algorithm>

#include "backend/metrics.h"
#include "cpu/append.h"
#include "cpu/decompose/winograd.h"
#include "passes/pipeline.h"
#include "support/lru_cache.h"

namespace quickmatch::cpu {
namespace {

constexpr NodeId kLargeGraph = 8192;

bool has_any(const Graph& graph, std::initializer_list<Op> ops) {
  for (NodeId id = 0; id < graph.size(); ++id) {
    if (std::ranges::find(ops, graph[id].op) != ops.end()) return true;
  }
  return false;
}

class SpecializedExecutable final : public Executable {
 public:
  SpecializedExecutable(const Graph& graph, std::vector<NodeId> weights,
                        std::vector<Append> appends,
                        std::shared_ptr<Compiler> compiler)
      : graph_(graph),  // a copy has no spare capacity
        weights_(std::move(weights)),
        appends_(std::move(appends)),
        compiler_(std::move(compiler)) {}

  std::vector<BufferRef> run(std::span<const Argument> arguments, std::span<const int64_t> scalars,
                             const RunOptions& options) const override {
    std::vector<int64_t> pitches;
    pitches.reserve(appends_.size());
    for (const Append& append : appends_) pitches.push_back(choose_pitch(append, arguments));
    const auto run_on = [&](std::span<const Argument> all) {
      try {
        return variant_for(arguments, pitches, false)->run(all, scalars, options);
      } catch (const CheckFailed& failed) {
        if (failed.origin != kWinogradCheck) throw;
      }
      return variant_for(arguments, pitches, true)->run(all, scalars, options);
    };
    if (appends_.empty()) return run_on(arguments);

    std::vector<Argument> all(arguments.begin(), arguments.end());
    std::vector<BufferRef> grown(appends_.size());
    for (size_t index = 0; index < appends_.size(); ++index) {
      if (pitches[index] == 0) continue;
      GrowingArray array = make_room(appends_[index], pitches[index], arguments);
      const int64_t bytes = array.blocks * array.pitch;
      all.push_back({std::make_shared<HostBuffer>(HostMemory(array.memory, array.block(0)),
                                                  bytes - array.begin, compiler_->pool())});
      grown[index] = std::make_shared<HostBuffer>(std::move(array), compiler_->pool());
    }
    std::vector<BufferRef> results = run_on(all);
    for (size_t index = 0; index < appends_.size(); ++index) {
      BufferRef& result = results[appends_[index].output];
      if (grown[index]) result = std::move(grown[index]);
      static_cast<HostBuffer&>(*result).mark_appended();
    }
    return results;
  }

  // The graph, and about as much again for a plan.
  int64_t footprint() const override { return 2 * int64_t{graph_.size()} * int64_t{sizeof(Node)}; }

  std::shared_ptr<const Executable> variant_for(std::span<const Argument> arguments,
                                                const std::vector<int64_t>& pitches,
                                                bool convolves_directly) const {
    std::vector<Bounds> found;
    found.reserve(weights_.size());
    for (const NodeId id : weights_) {
      const Node& weight = graph_[id];
      found.push_back(
          buffer_of(arguments, weight.ints[0], weight.type.bytes()).bounds_as(weight.type.dtype));
    }
    const FirstWithRoom room{std::ssize(arguments)};
    std::string key(bytes_of(
        std::array<int64_t, 2>{appends_.empty() ? 0 : room.index, convolves_directly ? 1 : 0}));
    key.append(bytes_of(found)).append(bytes_of(pitches));
    std::unique_lock lock(mutex_);
    if (const auto* known = variants_.find(key)) return *known;
    lock.unlock();
    std::optional<Timed> timed;
    if (!arguments.empty())
      timed.emplace("CompileTime", Activity::Planning);  // or else the caller is timing it
    ArgumentBounds bounds;
    for (size_t index = 0; index < found.size(); ++index)
      bounds[graph_[weights_[index]].ints[0]] = found[index];
    const bool has_room = std::ranges::any_of(pitches, std::identity());
    Graph graph = has_room ? with_room(graph_, appends_, pitches, room.index) : graph_;
    graph.numerics.convolves_directly |= convolves_directly;
    graph.may_be_declined &= !convolves_directly;  // which is compiled during a run
    std::shared_ptr<const Executable> variant =
        compiler_->compile(std::move(graph), bounds, has_room ? room : FirstWithRoom());
    if (graph_.size() >= kLargeGraph) release_freed_heap();
    lock.lock();
    return variants_.insert(key, std::move(variant));
  }

 private:
  Graph graph_;
  std::vector<NodeId> weights_;
  std::vector<Append> appends_;
  std::shared_ptr<Compiler> compiler_;
  mutable std::mutex mutex_;
  // Layers that share a graph may differ, as when only some have weights of four bits.
  mutable LruCache<std::string, std::shared_ptr<const Executable>> variants_{{.entries = 8}};
};

}  // namespace

std::shared_ptr<const Executable> compile_specialized(Graph graph,
                                                      std::shared_ptr<Compiler> compiler) {
  // Rolling a cache and then writing its last token is an append, once that has been simplified.
  // And a large graph that will be kept is best kept small.
  if ((has_any(graph, {Op::Scatter}) && has_any(graph, {Op::Concat})) ||
      (graph.size() >= kLargeGraph && !quantized_weights(graph).empty())) {
    graph = optimize(std::move(graph));
  }
  std::vector<NodeId> weights = quantized_weights(graph);
  std::vector<Append> appends = find_appends(graph);
  const bool needs_arguments = !weights.empty() || !appends.empty();
  graph.may_be_declined &= !needs_arguments;
  if (!needs_arguments && !has_any(graph, {Op::Conv, Op::ConvInputGrad, Op::ConvWeightGrad}))
    return compiler->compile(std::move(graph));
  auto executable = std::make_shared<SpecializedExecutable>(
      graph, std::move(weights), std::move(appends), std::move(compiler));
  if (!needs_arguments) executable->variant_for({}, {}, false);
  return executable;
}

}  // namespace quickmatch::cpu
