#include "pjrt/runtime/client.h"

#include <llvm/ADT/ScopeExit.h>
#include <llvm/ADT/StringMap.h>
#include <llvm/TargetParser/Host.h>
#include <unistd.h>

#include <algorithm>
#include <bit>
#include <fstream>
#include <set>

#include "backend/metrics.h"
#include "backend/settings.h"
#include "pjrt/runtime/compile_options.h"
#include "pjrt/text/function.h"
#include "support/errors.h"

namespace quickmatch::pjrt {
namespace {

abi::Text text_of(std::string_view text) { return {text.data(), text.size()}; }
std::string string_of(abi::Text text) { return {text.data, text.size}; }

abi::Option option_of(const std::string& name, const ClientOption& value) {
  const auto address = [](const auto& items) { return reinterpret_cast<uintptr_t>(items.data()); };
  abi::Option option{.name = text_of(name), .count = 1};
  if (const auto* flag = std::get_if<bool>(&value)) {
    std::tie(option.kind, option.value) = std::pair(abi::Option::Bool, *flag ? 1 : 0);
  } else if (const auto* real = std::get_if<float>(&value)) {
    std::tie(option.kind, option.value) =
        std::pair(abi::Option::Float, std::bit_cast<uint32_t>(*real));
  } else if (const auto* text = std::get_if<std::string>(&value)) {
    std::tie(option.kind, option.value, option.count) =
        std::tuple(abi::Option::String, address(*text), text->size());
  } else {
    const auto& list = std::get<std::vector<int64_t>>(value);
    std::tie(option.kind, option.value, option.count) =
        std::tuple(abi::Option::Integers, address(list), list.size());
  }
  return option;
}

abi::Client* create_client(const Plugin& plugin, const Target& target) {
  std::vector<abi::Option> options;
  for (const auto& [name, value] : target.options) options.push_back(option_of(name, value));
  return plugin.call(abi::CreateClient{options.data(), options.size()}).client;
}

// What a compiled module depends on, beside the device and the options: the plugin's file, the
// flags that XLA reads from the environment, and for code that runs on the host, its processor.
std::string describe_compiler(const std::filesystem::path& library) {
  std::string text =
      join_text(file_size(library), ' ', last_write_time(library).time_since_epoch().count());
  for (const char* name : {"XLA_FLAGS", "LIBTPU_INIT_ARGS"}) {
    if (const char* flags = std::getenv(name)) text += join_text(' ', name, '=', flags);
  }
  std::set<std::string> features{llvm::sys::getHostCPUName().str()};
  for (const auto& feature : llvm::sys::getHostCPUFeatures()) {
    if (feature.second) features.insert(feature.first().str());
  }
  for (const std::string& feature : features) text += ' ' + feature;
  return text;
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
  const std::string version = string_of(plugin_.call(abi::PlatformVersion{handle_.get()}).answer);
  disk_.emplace(settings().cache_directory,
                description_ + version + compile_options_ + describe_compiler(target.library),
                settings().cache_bytes, settings().cache_is_read_only);
}

void Client::choose_device(int index) {
  platform_ = string_of(plugin_.call(abi::PlatformName{handle_.get()}).answer);
  const abi::Devices devices = plugin_.call(abi::AddressableDevices{handle_.get()}).answer;
  const auto count = static_cast<int>(devices.size);
  // A plugin that lists one device was told which to use. All CPU devices share the same cores.
  require(index < count || count == 1 || (count > 0 && platform_ == "cpu"), "local rank ", index,
          " has no device of its own: the PJRT plugin for '", platform_, "' has ", count);
  device_ = devices.data[index % count];
  abi::Description* const about = plugin_.call(abi::DeviceDescription{device_}).answer;
  const int id = plugin_.call(abi::DeviceId{about}).answer;
  description_ = join_text(platform_, ':', id, " (",
                           string_of(plugin_.call(abi::DeviceKind{about}).answer), ')');
  compile_options_ = compile_options(platform_, id);
}

template <typename Destroy, typename Object>
std::shared_ptr<Object> Client::own(Object* object) {
  return {object, [client = shared_from_this()](Object* dead) mutable {
            client->plugin_.call_quietly(Destroy{dead});
            client.reset();  // a weak pointer may keep this function for longer
          }};
}

Event Client::own_event(abi::Event* event) const {
  return {event,
          [plugin = plugin_](abi::Event* dead) { plugin.call_quietly(abi::DestroyEvent{dead}); }};
}

std::optional<int64_t> Client::spare_bytes() const {
  const std::optional<abi::MemoryStats> stats = plugin_.call_quietly(abi::MemoryStats{device_});
  if (!stats || !stats->limit.is_set) return std::nullopt;
  return stats->limit.value - (stats->peak.is_set ? stats->peak.value : stats->in_use);
}

Handle Client::upload(const void* data, const PaddedType& type) {
  std::vector<std::byte> padded(type.is_padded() ? type.whole().bytes() : 0);
  if (type.is_padded()) {
    copy_corner(type.type, data, type.type.shape, padded.data(), type.bounds);
    data = padded.data();
  }
  const abi::BufferFromHost sent =
      plugin_.call(abi::BufferFromHost{.client = handle_.get(),
                                       .data = data,
                                       .element_type = abi::element_type(type.type.dtype),
                                       .dims = type.bounds.data(),
                                       .rank = type.bounds.size(),
                                       .device = device_});
  const Event done = own_event(sent.done);
  return own<abi::DestroyBuffer>(sent.buffer);
}

void Client::download(const Handle& buffer, const PaddedType& type, void* destination) const {
  if (type.is_padded()) {
    std::vector<std::byte> padded(type.whole().bytes());
    download(buffer, {type.whole()}, padded.data());
    return copy_corner(type.type, padded.data(), type.bounds, destination, type.type.shape);
  }
  // The device may keep its dimensions in another order.
  Dims minor_to_major = counting(0, type.type.rank());
  std::ranges::reverse(minor_to_major);
  const abi::Sized<abi::Layout> row_major{
      .fields = {.minor_to_major = minor_to_major.data(), .rank = minor_to_major.size()}};
  const abi::BufferToHost request{buffer.get(), &row_major, destination,
                                  static_cast<size_t>(type.type.bytes())};
  const Event done = own_event(plugin_.call(request).done);
  plugin_.call(abi::AwaitEvent{done.get()});
}

// A plugin need not be able to serialize, and may refuse what it once wrote.
abi::Executable* Client::load_from_disk(const std::string& key) const {
  const std::optional<std::string> bytes = disk_->find(key);
  if (!bytes) return nullptr;
  const auto loaded = plugin_.call_quietly(abi::Deserialize{handle_.get(), text_of(*bytes)});
  if (loaded) ++counter("PluginCacheHit");
  return loaded ? loaded->executable : nullptr;
}

void Client::save_to_disk(const std::string& key, abi::Executable* executable) const {
  if (!disk_->is_writable()) return;
  const auto compiled = plugin_.call_quietly(abi::GetCompiled{executable});
  if (!compiled) return;
  const auto serialized = plugin_.call_quietly(abi::Serialize{compiled->answer});
  plugin_.call_quietly(abi::DestroyCompiled{compiled->answer});
  if (!serialized) return;
  const auto destroy = llvm::make_scope_exit([&] { serialized->destroy(serialized->owner); });
  disk_->store(key, {serialized->bytes.data, serialized->bytes.size});
}

ModuleRef Client::compile(const std::string& stablehlo) {
  const std::string key = digest(stablehlo);
  std::unique_lock lock(mutex_);
  if (ModuleRef known = modules_[key].lock()) return known;
  lock.unlock();
  dump(stablehlo);
  const auto module = std::make_shared<Module>();
  if (abi::Executable* const loaded = load_from_disk(key)) {
    module->handle = own<abi::DestroyExecutable>(loaded);
  } else {
    ++counter("PluginCompile");
    const Timed timed("PluginCompileTime", Activity::Compiling);
    const abi::Sized<abi::Source> source{.fields = {text_of(stablehlo), text_of("mlir")}};
    const abi::Compile request{handle_.get(), &source, text_of(compile_options_)};
    module->handle = own<abi::DestroyExecutable>(plugin_.call(request).executable);
    save_to_disk(key, module->handle.get());
  }
  lock.lock();
  std::erase_if(modules_, [](const auto& entry) { return entry.second.expired(); });
  modules_[key] = module;
  return module;
}

Client::Started Client::start(const Module& module, Span<Handle> arguments, size_t result_count,
                              Span<int64_t> kept) {
  static std::atomic<int64_t>& count = counter("PluginExecute");
  std::vector<abi::Buffer*> inputs;
  for (const Handle& argument : arguments) inputs.push_back(argument.get());
  std::vector<abi::Buffer*> outputs(result_count);
  abi::Buffer* const* const input_list = inputs.data();
  abi::Buffer** const output_list = outputs.data();
  abi::Event* done = nullptr;
  const abi::Sized<abi::ExecuteOptions> options{
      .fields = {.kept_arguments = kept.data(), .kept_argument_count = kept.size()}};
  plugin_.call(abi::Execute{module.handle.get(), &options, &input_list, 1, inputs.size(),
                            &output_list, &done});
  ++count;
  Started started{.done = own_event(done)};
  for (abi::Buffer* const output : outputs)
    started.results.push_back(own<abi::DestroyBuffer>(output));
  return started;
}

std::exception_ptr Client::wait(const Event& done) const {
  try {
    plugin_.call(abi::AwaitEvent{done.get()});
    return nullptr;
  } catch (const Error&) {
    return std::current_exception();
  }
}

}  // namespace quickmatch::pjrt
