// One device of a plugin, or for SPMD all of them as one, with its buffers and executables. Each of
// those keeps the client alive.
#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <unordered_map>
#include <vector>

#include "backend/code_cache.h"
#include "pjrt/runtime/padded_type.h"
#include "pjrt/runtime/plugin.h"
#include "pjrt/runtime/target.h"
#include "pjrt/text/function.h"

namespace quickmatch::pjrt {

struct Shards {
  std::vector<std::shared_ptr<abi::Buffer>> buffers;  // by device
  Sharding sharding;
};
using Handle = std::shared_ptr<const Shards>;
using Event = std::shared_ptr<std::vector<abi::Event*>>;  // by device

struct Module {
  struct Code {
    std::shared_ptr<abi::Executable> handle;
    std::vector<Sharding> results;  // empty for one device
  };
  Code code;  // for one device
  // For several, it is compiled when it is run, for the shardings that its arguments then have.
  Function function;
  mutable std::map<std::string, Code> partitioned;  // the client's mutex guards this

  mutable std::atomic<bool> has_run = false;
};
using ModuleRef = std::shared_ptr<const Module>;

// Thread-safe.
class Client : public std::enable_shared_from_this<Client> {
 public:
  explicit Client(const Target& target);

  const std::string& platform() const { return platform_; }
  const std::string& description() const { return description_; }
  int device_count() const { return static_cast<int>(devices_.size()); }
  bool is_same_process() const { return plugin_.is_same_process(); }
  void require_same_process() const { plugin_.require_same_process(); }
  // The device's memory that has never been in use, if the plugin tells.
  std::optional<int64_t> spare_bytes() const;

  // On the host, the contents are dense.
  Handle upload(const void* data, const PaddedType& type, const Sharding& sharding = {});
  void download(const Handle& buffer, const PaddedType& type, void* destination) const;
  // What each device holds of the array, by the plugin's own account.
  Dims bytes_on_devices(const Handle& buffer) const;

  // The same function gives the same module while anything holds it, and later one from the disk.
  // `footprint` grows by an estimate of the module's memory.
  ModuleRef compile(const Function& function, int64_t* footprint = nullptr);

  struct Started {
    std::vector<Handle> results;
    Event done;
  };
  // Returns once the run is enqueued. The arguments that the module marks as donated become
  // invalid, except those listed in `kept`. `updates` pairs results with the arguments that they
  // replace, whose shardings they keep.
  using Updates = Span<std::pair<size_t, size_t>>;
  Started start(const Module& module, Span<Handle> arguments, size_t result_count,
                Span<int64_t> kept, Updates updates);
  // Null if the run succeeded.
  std::exception_ptr wait(const Event& done) const;

 private:
  template <typename Destroy, typename Object>
  std::shared_ptr<Object> own(Object* object);
  Event own_events(std::vector<abi::Event*> events) const;
  std::shared_ptr<abi::Buffer> own_buffer(abi::Buffer* buffer);
  void choose_devices(const Target& target);
  std::shared_ptr<abi::Buffer> upload_to(abi::Device* device, const void* data, const Type& type);
  void download_from(abi::Buffer* buffer, const Type& type, void* destination) const;
  Module::Code load(const std::string& stablehlo, Span<Sharding> results);
  std::vector<Sharding> shardings_of_results(abi::Executable* executable) const;
  const Module::Code& code_for(const Module& module, Span<Handle> arguments, Updates updates);
  abi::Executable* load_from_disk(const std::string& key) const;
  void save_to_disk(const std::string& key, abi::Executable* executable) const;

  Plugin plugin_;
  std::shared_ptr<abi::Client> handle_;
  std::vector<abi::Device*> devices_;
  Dims device_ids_;
  std::string platform_;
  std::string description_;
  std::optional<CodeCache> disk_;

  std::mutex mutex_;
  std::unordered_map<std::string, std::weak_ptr<const Module>> modules_;  // by the text's digest
};

}  // namespace quickmatch::pjrt
