// The PJRT back end: graphs go as StableHLO to a plugin, which compiles and runs them.
#pragma once

#include <filesystem>
#include <memory>
#include <string>

#include "backend/backend.h"

namespace quickmatch::pjrt {

struct Target {
  std::filesystem::path library;
  int device_index = 0;  // among this host's
  bool is_cuda = false;  // it is XLA's plugin for NVIDIA's GPUs, and takes that one's options
};

class PluginBackend : public Backend {
 public:
  // The platform, the device's number and its kind, in the plugin's words.
  virtual std::string description() const = 0;
};

// Loads and initializes the plugin. Throws Error if that fails.
std::shared_ptr<PluginBackend> make_backend(const Target& target);

}  // namespace quickmatch::pjrt
