// Which plugin to load, and which of its devices to use.
#pragma once

#include <filesystem>

namespace quickmatch::pjrt {

struct Target {
  std::filesystem::path library;
  int device_index = 0;  // among this host's devices
  bool is_cuda = false;  // the plugin is XLA's for NVIDIA GPUs, which takes client options
};

}  // namespace quickmatch::pjrt
