// Every setting that the environment can make. docs/settings.md lists them for users.
#pragma once

#include <cstdint>
#include <filesystem>
#include <string_view>

namespace quickmatch {

enum class Mode : uint8_t {
  Compile,    // lower what has a lowering, and call PyTorch's CPU kernels for the rest
  Strict,     // the same, but a library call is an error
  Reference,  // everything but random numbers is a library call
  Check,      // run each graph both compiled and as the reference, and compare
};

std::string_view name_of(Mode mode);
// Throws Error, which calls the text `subject`, unless it names a mode.
Mode parse_mode(std::string_view text, std::string_view subject);

struct Settings {
  Mode mode = Mode::Compile;
  std::filesystem::path dump_directory;   // where each new graph's text goes; empty for nowhere
  std::filesystem::path cache_directory;  // of machine code; empty for no cache on disk
  int64_t cache_bytes = int64_t{256} << 20;
  bool cache_is_read_only = false;

  // Throws Error, naming the variable and its good values, on a bad one.
  static Settings from_environment();
};

// The environment as it was at first use.
const Settings& settings();

// Puts the cache of machine code elsewhere. Call it before any back end is made.
void use_cache(const std::filesystem::path& directory, bool is_read_only);

}  // namespace quickmatch
