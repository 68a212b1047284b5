#include "cpu/specialize.h"

#include "backend/metrics.h"
#include "support/lru_cache.h"

namespace quickmatch::cpu {
namespace {

class SpecializedExecutable final : public Executable {
 public:
  SpecializedExecutable(Graph graph, std::vector<NodeId> weights,
                        std::shared_ptr<Compiler> compiler)
      : graph_(std::move(graph)), weights_(std::move(weights)), compiler_(std::move(compiler)) {}

  std::vector<BufferRef> run(std::span<const Argument> arguments, std::span<const int64_t> scalars,
                             const RunOptions& options) const override {
    return variant_for(arguments)->run(arguments, scalars, options);
  }

  // The graph, and about as much again for a plan.
  int64_t footprint() const override { return 2 * int64_t{graph_.size()} * int64_t{sizeof(Node)}; }

 private:
  std::shared_ptr<const Executable> variant_for(std::span<const Argument> arguments) const {
    std::vector<Bounds> found;
    for (const NodeId id : weights_) {
      const Node& weight = graph_[id];
      found.push_back(
          buffer_of(arguments, weight.ints[0], weight.type.bytes()).bounds_as(weight.type.dtype));
    }
    std::unique_lock lock(mutex_);
    if (const auto* known = variants_.find(bytes_of(found))) return *known;
    lock.unlock();
    const Timed timed("CompileTime");
    ArgumentBounds bounds;
    for (size_t index = 0; index < found.size(); ++index)
      bounds[graph_[weights_[index]].ints[0]] = found[index];
    std::shared_ptr<const Executable> variant = compiler_->compile(graph_, bounds);
    lock.lock();
    return variants_.insert(bytes_of(found), std::move(variant));
  }

  Graph graph_;
  std::vector<NodeId> weights_;
  std::shared_ptr<Compiler> compiler_;
  mutable std::mutex mutex_;
  // Layers that share a graph may differ, as when only some have weights of four bits.
  mutable LruCache<std::string, std::shared_ptr<const Executable>> variants_{{.entries = 8}};
};

}  // namespace

std::shared_ptr<const Executable> compile_specialized(Graph graph,
                                                      std::shared_ptr<Compiler> compiler) {
  std::vector<NodeId> weights = quantized_weights(graph);
  if (weights.empty()) return compiler->compile(std::move(graph));
  return std::make_shared<SpecializedExecutable>(std::move(graph), std::move(weights),
                                                 std::move(compiler));
}

}  // namespace quickmatch::cpu
