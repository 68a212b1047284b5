#include "pjrt/backend.h"

#include <cstring>

#include "pjrt/executable.h"
#include "pjrt/partition.h"
#include "pjrt/runtime/buffer.h"

namespace quickmatch::pjrt {
namespace {

class ClientBackend final : public PluginBackend {
 public:
  explicit ClientBackend(const Target& target)
      : device_(std::make_shared<Retyper>(std::make_shared<Client>(target))) {}

  BufferRef upload(const void* data, const Type& type) override {
    HostMemory copy = allocate_on_host(type.bytes());
    if (type.bytes() > 0) std::memcpy(copy.get(), data, type.bytes());
    return adopt(std::move(copy), type);
  }

  BufferRef adopt(HostMemory data, const Type& type) override {
    return std::make_shared<DeviceBuffer>(device_, std::move(data), type.bytes());
  }

  std::shared_ptr<const Executable> compile(Graph graph) override {
    return make_executable(partition_graph(std::move(graph)), device_);
  }

  void synchronize() override { device_->client().synchronize(); }
  std::string description() const override { return device_->client().description(); }

 private:
  std::shared_ptr<Retyper> device_;
};

}  // namespace

std::shared_ptr<PluginBackend> make_backend(const Target& target) {
  return std::make_shared<ClientBackend>(target);
}

}  // namespace quickmatch::pjrt
