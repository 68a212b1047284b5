#include "backend/settings.h"

#include <algorithm>
#include <charconv>
#include <cstdlib>
#include <string_view>

#include "support/errors.h"

namespace quickmatch {
namespace {

constexpr std::string_view kModeNames[] = {"compile", "strict", "reference", "check"};

std::string_view variable(const char* name) {
  const char* const value = std::getenv(name);  // NOLINT(concurrency-mt-unsafe): we never set any
  return value != nullptr ? value : "";
}

int64_t read_megabytes(const char* name, int64_t unset) {
  const std::string_view text = variable(name);
  if (text.empty()) return unset;
  uint32_t megabytes = 0;
  const auto [end, error] = std::from_chars(text.begin(), text.end(), megabytes);
  require(error == std::errc() && end == text.end(), name, " is '", text,
          "', but must be a whole number of megabytes");
  return int64_t{megabytes} << 20;
}

// The XDG specification says to ignore a relative path.
std::filesystem::path user_cache_directory() {
  const std::filesystem::path cache_home = variable("XDG_CACHE_HOME");
  if (cache_home.is_absolute()) return cache_home / "quickmatch";
  const std::filesystem::path home = variable("HOME");
  return home.is_absolute() ? home / ".cache" / "quickmatch" : std::filesystem::path();
}

Settings& current() {
  static auto* const instance = new Settings(Settings::from_environment());
  return *instance;
}

}  // namespace

std::string_view name_of(Mode mode) { return kModeNames[static_cast<int>(mode)]; }

Mode parse_mode(std::string_view text, std::string_view subject) {
  const auto* const found = std::ranges::find(kModeNames, text);
  require(found != std::end(kModeNames), subject, " is '", text,
          "', but must be compile, strict, reference or check");
  return static_cast<Mode>(found - kModeNames);
}

Settings Settings::from_environment() {
  Settings result;
  if (const std::string_view mode = variable("QUICKMATCH_MODE"); !mode.empty()) {
    result.mode = parse_mode(mode, "QUICKMATCH_MODE");
  }
  result.dot_instruction = variable("QUICKMATCH_DOT");
  result.dump_directory = variable("QUICKMATCH_DUMP");
  result.cache_bytes = read_megabytes("QUICKMATCH_CACHE_MB", result.cache_bytes);
  if (result.cache_bytes > 0) result.cache_directory = user_cache_directory();
  return result;
}

const Settings& settings() { return current(); }

void use_cache(const std::filesystem::path& directory, bool is_read_only) {
  if (current().cache_bytes > 0) current().cache_directory = directory;
  current().cache_is_read_only = is_read_only;
}

}  // namespace quickmatch
