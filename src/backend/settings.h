// Every setting that the environment can make. docs/settings.md lists them for users.
#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>

namespace quickmatch {

enum class Mode : uint8_t {
  Compile,    // lower what has a lowering, and call PyTorch's CPU kernels for the rest
  Strict,     // the same, but a fallback is an error
  Reference,  // everything but random numbers is a fallback
  Check,      // run each graph both compiled and as in Reference, and compare
};

std::string_view name_of(Mode mode);
// Throws Error unless `text` names a mode. The message refers to the text as `subject`.
Mode parse_mode(std::string_view text, std::string_view subject);

struct Settings {
  Mode mode = Mode::Compile;
  std::filesystem::path dump_directory;   // where each new graph's text goes; empty for nowhere
  std::filesystem::path cache_directory;  // of machine code; empty for no cache on disk
  int64_t cache_bytes = int64_t{256} << 20;
  bool cache_is_read_only = false;
  std::string
      dot_instruction;  // the only one that the CPU backend may use; empty for its own choice

  // On a bad value, throws an Error that names the variable and its valid values.
  static Settings from_environment();
};

// The environment as it was at first use.
const Settings& settings();

// Puts the cache of machine code elsewhere. Call it before any backend is made.
void use_cache(const std::filesystem::path& directory, bool is_read_only);

}  // namespace quickmatch
