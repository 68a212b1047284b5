#include "pjrt/backend.h"

#include <cstring>

#include "backend/metrics.h"
#include "pjrt/buckets/buckets.h"
#include "pjrt/cudnn_check.h"
#include "pjrt/executable.h"
#include "pjrt/runtime/buffer.h"
#include "pjrt/text/cudnn.h"

namespace quickmatch::pjrt {
namespace {

class ClientBackend final : public PluginBackend {
 public:
  ClientBackend(const Target& target, std::shared_ptr<Backend> host)
      : device_(std::make_shared<Retyper>(std::make_shared<Client>(target))) {
    context_->device = device_;
    context_->host = std::move(host);
    context_->pad = std::bind_front(&Buckets::pad, std::make_shared<Buckets>());
  }

  BufferRef upload(const void* data, const Type& type) override {
    HostMemory copy = allocate_on_host(type.bytes());
    if (type.bytes() > 0) std::memcpy(copy.get(), data, type.bytes());
    return adopt(std::move(copy), type);
  }

  BufferRef adopt(HostMemory data, const Type& type) override {
    return std::make_shared<DeviceBuffer>(device_, std::move(data), type.bytes());
  }

  std::shared_ptr<const Executable> compile(Graph graph) override {
    if (wants_cudnn(graph)) {
      try {
        if (has_cudnn()) return make_executable(graph, Dialect::Cuda, context_);
      } catch (const Error&) {  // NOLINT(bugprone-empty-catch): cuDNN has no kernel for some shape
      }
      ++counter("PluginUnfusedAttention");
    }
    return make_executable(std::move(graph), Dialect::StableHlo, context_);
  }

  void synchronize() override {
    device_->queue().wait();
    device_->queue().report_fault();
  }

  bool pads_lengths() const override { return true; }
  std::string description() const override { return device_->queue().client().description(); }
  int device_count() const override { return device_->queue().client().device_count(); }

  BufferRef shard(const Buffer& buffer, const Type& type, const Sharding& sharding) override {
    const HostMemory bytes = static_cast<const DeviceBuffer&>(buffer).on_host(0, type.bytes());
    return std::make_shared<DeviceBuffer>(device_,
                                          device_->queue().upload(bytes.get(), {type}, sharding));
  }

  std::pair<Sharding, Dims> placement(Buffer& buffer, const Type& type) override {
    RunQueue& queue = device_->queue();
    const Handle shards = queue.shards_of(*static_cast<DeviceBuffer&>(buffer).on_device(0, {type}));
    return {shards->sharding, queue.client().bytes_on_devices(shards)};
  }

 private:
  bool wants_cudnn(Graph& graph) const {
    if (device_->queue().client().platform() != "cuda" || device_count() > 1) return false;
    for (NodeId id = 0; id < graph.size(); ++id) {
      const bool is_attention = graph[id].op == Op::Attention || graph[id].op == Op::AttentionGrad;
      if (is_attention && fits_cudnn(AttentionInputs::of({graph, id}))) return true;
    }
    return false;
  }

  bool has_cudnn() {
    std::call_once(cudnn_checked_, [&] { has_cudnn_ = attention_agrees(context_, Dialect::Cuda); });
    return has_cudnn_;
  }

  std::once_flag cudnn_checked_;
  bool has_cudnn_ = false;
  std::shared_ptr<Retyper> device_;
  std::shared_ptr<Context> context_ = std::make_shared<Context>();
};

}  // namespace

std::shared_ptr<PluginBackend> make_backend(const Target& target, std::shared_ptr<Backend> host) {
  return std::make_shared<ClientBackend>(target, std::move(host));
}

}  // namespace quickmatch::pjrt
