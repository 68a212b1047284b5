#include "pjrt/runtime/client.h"

#include <unistd.h>

#include <algorithm>
#include <fstream>

#include "backend/metrics.h"
#include "backend/settings.h"
#include "pjrt/runtime/compile_options.h"
#include "pjrt/text/function.h"
#include "support/errors.h"

namespace quickmatch::pjrt {
namespace {

// Otherwise a loop that never reads a result would enqueue runs, and hold their memory, without
// limit.
constexpr size_t kMaxRunsInFlight = 16;

int element_type(DType dtype) {
  constexpr int kCodes[kDTypeCount] = {1, 6, 7, 8, 9, 2, 3, 4, 5, 10, 13, 11, 12};
  return kCodes[static_cast<int>(dtype)];
}

abi::Text text_of(std::string_view text) { return {text.data(), text.size()}; }
std::string string_of(abi::Text text) { return {text.data, text.size}; }

abi::Client* create_client(const Plugin& plugin, const Target& target) {
  const int64_t index = target.device_index;
  std::vector<abi::Option> options;
  if (target.is_cuda) {
    // By default it would open every GPU, and take most of the memory of each at once.
    options = {
        {.name = text_of("visible_devices"),
         .kind = abi::Option::Integers,
         .value = &index,
         .count = 1},
        {.name = text_of("preallocate"), .kind = abi::Option::Bool, .value = nullptr, .count = 1}};
  }
  return plugin.call(abi::CreateClient{options.data(), options.size()}).client;
}

void dump(const std::string& stablehlo) {
  const std::filesystem::path& directory = settings().dump_directory;
  static std::atomic<int> count = 0;
  if (directory.empty()) return;
  std::ofstream(directory / join_text("module-", getpid(), "-", count++, ".mlir")) << stablehlo;
}

}  // namespace

Client::Client(const Target& target)
    : plugin_(target.library),
      handle_(create_client(plugin_, target), [plugin = plugin_](abi::Client* client) {
        plugin.call_quietly(abi::DestroyClient{client});
      }) {
  choose_device(target.device_index);
}

Client::~Client() {
  for (const Event& run : runs_) plugin_.call_quietly(abi::AwaitEvent{run.get()});
}

void Client::choose_device(int index) {
  const std::string platform = string_of(plugin_.call(abi::PlatformName{handle_.get()}).answer);
  const abi::Devices devices = plugin_.call(abi::AddressableDevices{handle_.get()}).answer;
  const auto count = static_cast<int>(devices.size);
  // A plugin that lists one device was told which to use. All CPU devices share the same cores.
  require(index < count || count == 1 || (count > 0 && platform == "cpu"), "local rank ", index,
          " has no device of its own: the PJRT plugin for '", platform, "' has ", count);
  device_ = devices.data[index % count];
  abi::Description* const about = plugin_.call(abi::DeviceDescription{device_}).answer;
  const int id = plugin_.call(abi::DeviceId{about}).answer;
  description_ = join_text(platform, ':', id, " (",
                           string_of(plugin_.call(abi::DeviceKind{about}).answer), ')');
  compile_options_ = compile_options(platform, id);
}

template <typename Destroy, typename Object>
std::shared_ptr<Object> Client::own(Object* object) {
  return {object, [client = shared_from_this()](Object* dead) mutable {
            client->plugin_.call_quietly(Destroy{dead});
            client.reset();  // a weak pointer may keep this function for longer
          }};
}

Client::Event Client::own_event(abi::Event* event) const {
  return {event,
          [plugin = plugin_](abi::Event* dead) { plugin.call_quietly(abi::DestroyEvent{dead}); }};
}

Array Client::upload(const void* data, const Type& type) {
  const abi::BufferFromHost sent =
      plugin_.call(abi::BufferFromHost{.client = handle_.get(),
                                       .data = data,
                                       .element_type = element_type(type.dtype),
                                       .dims = type.shape.data(),
                                       .rank = type.shape.size(),
                                       .device = device_});
  const Event done = own_event(sent.done);
  return {own<abi::DestroyBuffer>(sent.buffer), type};
}

void Client::download(const Array& array, void* destination) const {
  // The device may keep its dimensions in another order.
  Dims minor_to_major = counting(0, array.type.rank());
  std::ranges::reverse(minor_to_major);
  const abi::Sized<abi::Layout> row_major{
      .fields = {.minor_to_major = minor_to_major.data(), .rank = minor_to_major.size()}};
  const abi::BufferToHost request{array.handle.get(), &row_major, destination,
                                  static_cast<size_t>(array.type.bytes())};
  const Event done = own_event(plugin_.call(request).done);
  plugin_.call(abi::AwaitEvent{done.get()});
}

std::shared_ptr<abi::Executable> Client::find_executable(const std::string& stablehlo) {
  const std::scoped_lock lock(mutex_);
  const auto found = executables_.find(stablehlo);
  return found == executables_.end() ? nullptr : found->second.lock();
}

LoadedExecutable Client::compile(std::string stablehlo, std::vector<Type> results) {
  if (auto known = find_executable(stablehlo)) return {std::move(known), std::move(results)};
  ++counter("PluginCompile");
  const Timed timed("PluginCompileTime");
  dump(stablehlo);
  const abi::Sized<abi::Source> source{.fields = {text_of(stablehlo), text_of("mlir")}};
  const abi::Compile request{handle_.get(), &source, text_of(compile_options_)};
  LoadedExecutable executable{own<abi::DestroyExecutable>(plugin_.call(request).executable),
                              std::move(results)};
  const std::scoped_lock lock(mutex_);
  std::erase_if(executables_, [](const auto& entry) { return entry.second.expired(); });
  executables_[std::move(stablehlo)] = executable.handle;
  return executable;
}

// An earlier run's error is ignored here, because reading that run's results raises it.
void Client::wait_for_room() {
  std::unique_lock lock(mutex_);
  if (runs_.size() < kMaxRunsInFlight) return;
  const Event oldest = runs_.front();
  lock.unlock();
  plugin_.call_quietly(abi::AwaitEvent{oldest.get()});
  lock.lock();
  std::erase(runs_, oldest);
}

std::vector<Array> Client::start(const LoadedExecutable& executable,
                                 std::span<const Array> arguments, std::span<const int64_t> kept,
                                 bool waits) {
  static std::atomic<int64_t>& started = counter("PluginExecute");
  wait_for_room();
  std::vector<abi::Buffer*> inputs;
  for (const Array& argument : arguments) inputs.push_back(argument.handle.get());
  std::vector<abi::Buffer*> outputs(executable.results.size());
  abi::Buffer* const* const input_list = inputs.data();
  abi::Buffer** const output_list = outputs.data();
  abi::Event* done = nullptr;
  const abi::Sized<abi::ExecuteOptions> options{
      .fields = {.kept_arguments = kept.data(), .kept_argument_count = kept.size()}};
  plugin_.call(abi::Execute{executable.handle.get(), &options, &input_list, 1, inputs.size(),
                            &output_list, &done});
  ++started;

  std::vector<Array> results;
  for (const Type& type : executable.results) {
    results.push_back({own<abi::DestroyBuffer>(outputs[results.size()]), type});
  }
  const Event run = own_event(done);
  if (waits) {
    plugin_.call(abi::AwaitEvent{run.get()});
  } else {
    const std::scoped_lock lock(mutex_);
    runs_.push_back(run);
  }
  return results;
}

void Client::synchronize() {
  if (!plugin_.is_same_process()) return;
  std::unique_lock lock(mutex_);
  const std::deque<Event> runs = runs_;
  lock.unlock();
  for (const Event& run : runs) plugin_.call_quietly(abi::AwaitEvent{run.get()});
  lock.lock();
  for (const Event& run : runs) std::erase(runs_, run);
  lock.unlock();
  for (const Event& run : runs) plugin_.call(abi::AwaitEvent{run.get()});
}

}  // namespace quickmatch::pjrt
