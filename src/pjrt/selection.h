// Which backend the environment asks for, and whether this machine can run it.
#pragma once

#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "pjrt/runtime/target.h"
#include "support/errors.h"

namespace quickmatch::pjrt {

class BadSetting : public Error {
 public:
  using Error::Error;
};

// Cpu is our own compiler, and Library whatever plugin PJRT_LIBRARY_PATH names.
enum class DeviceType : uint8_t { Cpu, Cuda, Tpu, Library };

std::string_view name_of(DeviceType type);  // as in PJRT_DEVICE
DeviceType parse_device_type(std::string_view name);

// None of this loads a library or starts a driver.
struct Selection {
  std::map<std::string, std::string> variables;  // those of the environment that matter
  std::vector<std::filesystem::path> packages;   // where Python's packages are installed
  std::filesystem::path root = "/";              // where /dev, /proc and /sys are

  static Selection from_environment(std::vector<std::filesystem::path> packages);

  DeviceType device_type() const;
  // Whether this process takes all of the devices, and the compiler partitions its graphs.
  bool uses_spmd() const;
  // How many processes a launcher should start on this host.
  int local_device_count() const;
  // Empty if the choice is our own CPU compiler. If the plugin or its hardware is missing, the
  // Error says what to install.
  std::optional<Target> find_plugin() const;
  // The environment variables to set for the plugin, unless the user has set them.
  std::map<std::string, std::string> plugin_variables() const;
};

}  // namespace quickmatch::pjrt
