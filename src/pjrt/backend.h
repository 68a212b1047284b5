// The PJRT backend: it hands graphs as StableHLO to a plugin, which compiles and runs them.
#pragma once

#include <memory>
#include <string>

#include "backend/backend.h"
#include "ir/sharding.h"
#include "pjrt/runtime/target.h"

namespace quickmatch::pjrt {

class PluginBackend : public Backend {
 public:
  // The platform, the device's number and its kind, as the plugin names them.
  virtual std::string description() const = 0;

  // For SPMD. `type` says how all the bytes of `buffer` are read.
  virtual int device_count() const = 0;
  virtual BufferRef shard(const Buffer& buffer, const Type& type, const Sharding& sharding) = 0;
  // Its sharding, and the bytes that it takes on each device.
  virtual std::pair<Sharding, Dims> placement(Buffer& buffer, const Type& type) = 0;
};

// Loads and initializes the plugin. Throws Error if that fails. `host`, if given, takes the small
// graphs that have only integers.
std::shared_ptr<PluginBackend> make_backend(const Target& target,
                                            std::shared_ptr<Backend> host = nullptr);

}  // namespace quickmatch::pjrt
