// Which plugin to load, and which of its devices to use.
#pragma once

#include <filesystem>
#include <map>
#include <string>
#include <variant>
#include <vector>

namespace quickmatch::pjrt {

using ClientOption = std::variant<bool, int64_t, float, std::string, std::vector<int64_t>>;

struct Target {
  std::filesystem::path library;
  int device_index = 0;  // among this host's devices
  std::map<std::string, ClientOption> options;
  bool uses_all_devices = false;  // for SPMD
};

}  // namespace quickmatch::pjrt
