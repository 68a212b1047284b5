// One device of a plugin, with its arrays and executables. Each of those keeps the client alive.
#pragma once

#include <deque>
#include <memory>
#include <mutex>
#include <span>
#include <string>
#include <unordered_map>
#include <vector>

#include "ir/type.h"
#include "pjrt/runtime/plugin.h"
#include "pjrt/runtime/target.h"

namespace quickmatch::pjrt {

// Memory on the device. Unlike a Buffer it has a type, which must match the parameter that it is
// passed to.
struct Array {
  std::shared_ptr<abi::Buffer> handle;
  Type type;
};

struct LoadedExecutable {
  std::shared_ptr<abi::Executable> handle;
  std::vector<Type> results;
};

// Thread-safe.
class Client : public std::enable_shared_from_this<Client> {
 public:
  explicit Client(const Target& target);
  ~Client();
  Client(const Client&) = delete;
  Client& operator=(const Client&) = delete;

  const std::string& description() const { return description_; }

  Array upload(const void* data, const Type& type);
  void download(const Array& array, void* destination) const;

  // The same text gives the same executable, for as long as anything holds that executable.
  LoadedExecutable compile(std::string stablehlo, std::vector<Type> results);
  // Returns once the run is enqueued or, if `waits` is set, finished. The arguments that the module
  // marks as donated become invalid, except those listed in `kept`.
  std::vector<Array> start(const LoadedExecutable& executable, std::span<const Array> arguments,
                           std::span<const int64_t> kept = {}, bool waits = false);
  void synchronize();

 private:
  using Event = std::shared_ptr<abi::Event>;

  template <typename Destroy, typename Object>
  std::shared_ptr<Object> own(Object* object);
  Event own_event(abi::Event* event) const;
  void choose_device(int index);
  std::shared_ptr<abi::Executable> find_executable(const std::string& stablehlo);
  void wait_for_room();

  Plugin plugin_;
  std::shared_ptr<abi::Client> handle_;
  abi::Device* device_ = nullptr;
  std::string description_;
  std::string compile_options_;

  std::mutex mutex_;
  std::deque<Event> runs_;  // those that may be in flight, the oldest first
  std::unordered_map<std::string, std::weak_ptr<abi::Executable>> executables_;
};

}  // namespace quickmatch::pjrt
