#include "pjrt/runtime/plugin.h"

#include <dlfcn.h>
#include <unistd.h>

#include "backend/backend.h"

namespace quickmatch::pjrt {
namespace {

const abi::Api* load(const std::filesystem::path& library) {
  // With a relative name, dlopen would search the system's directories.
  void* const handle = dlopen(std::filesystem::absolute(library).c_str(), RTLD_LAZY | RTLD_LOCAL);
  if (handle == nullptr) throw Error(join_text("cannot load the PJRT plugin: ", dlerror()));
  const auto get_api = reinterpret_cast<const abi::Api* (*)()>(dlsym(handle, "GetPjrtApi"));
  const abi::Api* const api = get_api != nullptr ? get_api() : nullptr;
  require(api != nullptr, library,
          " is not a PJRT plugin: it has no GetPjrtApi that gives a table");
  require(api->major_version == abi::kMajorVersion &&
              api->minor_version >= abi::kOldestMinorVersion && api->size >= sizeof(abi::Api),
          "the plugin ", library, " has version ", api->major_version, '.', api->minor_version,
          " of the PJRT interface, but Quickmatch needs ", abi::kMajorVersion, '.',
          abi::kOldestMinorVersion, " or a later ", abi::kMajorVersion, ".x");
  return api;
}

}  // namespace

Plugin::Plugin(const std::filesystem::path& library) : api_(load(library)), process_(getpid()) {
  call(abi::Initialize{});
}

bool Plugin::is_same_process() const { return getpid() == process_; }

void Plugin::require_same_process() const {
  require(is_same_process(),
          "a forked child cannot use the PJRT plugin that its parent started, since it has none of "
          "the plugin's threads. Start the child with multiprocessing's 'spawn' method");
}

void Plugin::raise(abi::Error* error) const {
  abi::Sized<abi::ErrorMessage> message{.fields = {error}};
  api_->functions[abi::ErrorMessage::kIndex](&message);
  const std::string what =
      join_text("the PJRT plugin failed: ",
                std::string_view(message.fields.answer.data, message.fields.answer.size));
  const int code = call(abi::ErrorCode{error}).answer;
  drop(error);
  // XLA's CPU runtime loses the code of an error that it meets after a run has started.
  if (code == abi::kResourceExhausted || what.find("Out of memory") != std::string::npos) {
    throw OutOfMemory(what);
  }
  throw Error(what);
}

// PJRT_Error_Destroy, like PJRT_Error_Message, returns void, so its result is ignored.
void Plugin::drop(abi::Error* error) const {
  abi::Sized<abi::DestroyError> arguments{.fields = {error}};
  api_->functions[abi::DestroyError::kIndex](&arguments);
}

}  // namespace quickmatch::pjrt
