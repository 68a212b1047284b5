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
#include "pjrt/runtime/result_shardings.h"
#include "pjrt/text/writers.h"
#include "support/allocator.h"
#include "support/errors.h"
#include "support/lru_cache.h"

namespace quickmatch::pjrt {
namespace {

abi::Text text_of(std::string_view text) { return {text.data(), text.size()}; }
std::string string_of(abi::Text text) { return {text.data, text.size}; }

abi::Option option_of(const std::string& name, const ClientOption& value) {
  const auto address = [](const auto& items) { return reinterpret_cast<uintptr_t>(items.data()); };
  abi::Option option{.name = text_of(name), .count = 1};
  if (const auto* flag = std::get_if<bool>(&value)) {
    std::tie(option.kind, option.value) = std::pair(abi::Option::Bool, *flag ? 1 : 0);
  } else if (const auto* integer = std::get_if<int64_t>(&value)) {
    std::tie(option.kind, option.value) = std::pair(abi::Option::Integer, *integer);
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

// The part of an array that `sharding.devices[index]` holds, and the byte at which it starts.
std::pair<Type, int64_t> tile_of(const Type& type, const Sharding& sharding, int64_t index) {
  if (!sharding.is_split()) return {type, 0};
  const Dims origin = sharding.tile_origin(type.shape, index / sharding.replicas());
  Type box{type.dtype, sharding.tile_shape(type.shape)};
  int64_t first = 0;
  for (int dim = 0; dim < type.rank(); ++dim) {
    box.shape[dim] = std::clamp<int64_t>(type.shape[dim] - origin[dim], 0, box.shape[dim]);
    first = first * type.shape[dim] + origin[dim];
  }
  return {box, box.elements() > 0 ? first * size_of(type.dtype) : 0};
}

// A result keeps the sharding that was asked for it, or else that of the argument that it replaces.
Partitioning partitioning_of(const Function& function, Span<Handle> arguments,
                             Client::Updates updates, int devices) {
  Partitioning partitioning{.devices = devices};
  for (const Handle& argument : arguments) partitioning.parameters.push_back(argument->sharding);
  partitioning.results.resize(function.results.size());
  for (const auto& [result, argument] : updates) {
    if (function.type_of(function.results[result]) == function.type_of(static_cast<int>(argument)))
      partitioning.results[result] = arguments[argument]->sharding;
  }
  for (size_t index = 0; index < function.results.size(); ++index) {
    const Form& form = function.instructions[function.results[index]].form;
    if (const auto* const asked = std::get_if<form::Shard>(&form))
      partitioning.results[index] = asked->sharding;
  }
  return partitioning;
}

}  // namespace

Client::Client(const Target& target)
    : plugin_(target.library),
      handle_(create_client(plugin_, target), [plugin = plugin_](abi::Client* client) {
        plugin.call_quietly(abi::DestroyClient{client});
      }) {
  choose_devices(target);
  const std::string version = string_of(plugin_.call(abi::PlatformVersion{handle_.get()}).answer);
  disk_.emplace(settings().cache_directory,
                description_ + version + compile_options(platform_, device_ids_) +
                    describe_compiler(target.library),
                settings().cache_bytes, settings().cache_is_read_only);
}

void Client::choose_devices(const Target& target) {
  const int index = target.device_index;
  platform_ = string_of(plugin_.call(abi::PlatformName{handle_.get()}).answer);
  const abi::Devices devices = plugin_.call(abi::AddressableDevices{handle_.get()}).answer;
  const auto count = static_cast<int>(devices.size);
  // A plugin that lists one device was told which to use. All CPU devices share the same cores.
  require(index < count || count == 1 || (count > 0 && platform_ == "cpu"), "local rank ", index,
          " has no device of its own: the PJRT plugin for '", platform_, "' has ", count);
  devices_ = {devices.data[index % count]};
  if (target.uses_all_devices) devices_.assign(devices.data, devices.data + count);
  std::string kind;
  for (abi::Device* const device : devices_) {
    abi::Description* const about = plugin_.call(abi::DeviceDescription{device}).answer;
    device_ids_.push_back(plugin_.call(abi::DeviceId{about}).answer);
    kind = string_of(plugin_.call(abi::DeviceKind{about}).answer);
  }
  description_ = join_text(platform_, ':', listed(device_ids_, ","), " (", kind, ')');
}

template <typename Destroy, typename Object>
std::shared_ptr<Object> Client::own(Object* object) {
  return {object, [client = shared_from_this()](Object* dead) mutable {
            client->plugin_.call_quietly(Destroy{dead});
            client.reset();  // a weak pointer may keep this function for longer
          }};
}

Event Client::own_events(std::vector<abi::Event*> events) const {
  return {new std::vector(std::move(events)), [plugin = plugin_](std::vector<abi::Event*>* dead) {
            for (abi::Event* const event : *dead) plugin.call_quietly(abi::DestroyEvent{event});
            delete dead;
          }};
}

std::shared_ptr<abi::Buffer> Client::own_buffer(abi::Buffer* buffer) {
  const auto size = plugin_.call_quietly(abi::BufferBytes{buffer});
  return {counted(own<abi::DestroyBuffer>(buffer), size ? static_cast<int64_t>(size->answer) : 0),
          buffer};
}

std::optional<int64_t> Client::spare_bytes() const {
  const std::optional<abi::MemoryStats> stats = plugin_.call_quietly(abi::MemoryStats{devices_[0]});
  if (!stats || !stats->limit.is_set) return std::nullopt;
  return stats->limit.value - (stats->peak.is_set ? stats->peak.value : stats->in_use);
}

std::shared_ptr<abi::Buffer> Client::upload_to(abi::Device* device, const void* data,
                                               const Type& type) {
  const abi::BufferFromHost sent =
      plugin_.call(abi::BufferFromHost{.client = handle_.get(),
                                       .data = data,
                                       .element_type = abi::element_type(type.dtype),
                                       .dims = type.shape.data(),
                                       .rank = type.shape.size(),
                                       .device = device});
  const Event done = own_events({sent.done});
  return own_buffer(sent.buffer);
}

Handle Client::upload(const void* data, const PaddedType& type, const Sharding& sharding) {
  const auto shards = std::make_shared<Shards>(Shards{.sharding = sharding});
  shards->buffers.resize(devices_.size());
  const Type tile{type.type.dtype, sharding.tile_shape(type.bounds)};
  std::vector<std::byte> staged;
  for (int64_t index = 0; index < device_count(); ++index) {
    if (tile != type.type) {
      staged.assign(tile.bytes(), {});
      const auto [box, offset] = tile_of(type.type, sharding, index);
      copy_corner(box, static_cast<const std::byte*>(data) + offset, type.type.shape, staged.data(),
                  tile.shape);
    }
    const int64_t device = sharding.is_set() ? sharding.devices[index] : index;
    shards->buffers[device] =
        upload_to(devices_[device], tile == type.type ? data : staged.data(), tile);
  }
  return shards;
}

void Client::download_from(abi::Buffer* buffer, const Type& type, void* destination) const {
  // The device may keep its dimensions in another order.
  Dims minor_to_major = counting(0, type.rank());
  std::ranges::reverse(minor_to_major);
  const abi::Sized<abi::Layout> row_major{
      .fields = {.minor_to_major = minor_to_major.data(), .rank = minor_to_major.size()}};
  const abi::BufferToHost request{buffer, &row_major, destination,
                                  static_cast<size_t>(type.bytes())};
  const Event done = own_events({plugin_.call(request).done});
  plugin_.call(abi::AwaitEvent{done->front()});
}

void Client::download(const Handle& buffer, const PaddedType& type, void* destination) const {
  const auto& [buffers, sharding] = *buffer;
  const Type tile{type.type.dtype, sharding.tile_shape(type.bounds)};
  if (tile == type.type) return download_from(buffers[0].get(), tile, destination);
  std::vector<std::byte> staged(tile.bytes());
  const int64_t replicas = sharding.is_set() ? sharding.replicas() : device_count();
  for (int64_t index = 0; index < device_count(); index += replicas) {
    download_from(buffers[sharding.is_set() ? sharding.devices[index] : 0].get(), tile,
                  staged.data());
    const auto [box, offset] = tile_of(type.type, sharding, index);
    copy_corner(box, staged.data(), tile.shape, static_cast<std::byte*>(destination) + offset,
                type.type.shape);
  }
}

Dims Client::bytes_on_devices(const Handle& buffer) const {
  Dims bytes;
  for (const auto& each : buffer->buffers)
    bytes.push_back(static_cast<int64_t>(plugin_.call(abi::BufferBytes{each.get()}).answer));
  return bytes;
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

std::vector<Sharding> Client::shardings_of_results(abi::Executable* executable) const {
  abi::Compiled* const compiled = plugin_.call(abi::GetCompiled{executable}).answer;
  const auto destroy =
      llvm::make_scope_exit([&] { plugin_.call_quietly(abi::DestroyCompiled{compiled}); });
  abi::Sized<abi::Source> program{};
  plugin_.call(abi::OptimizedProgram{compiled, &program});
  std::string code(program.fields.code.size, '\0');
  program.fields.code.data = code.data();
  plugin_.call(abi::OptimizedProgram{compiled, &program});
  return result_shardings(code, string_of(program.fields.format));
}

Module::Code Client::load(const std::string& stablehlo, Span<Sharding> results) {
  dump(stablehlo);
  const std::string key = digest(stablehlo);
  Module::Code code{.results = {results.begin(), results.end()}};
  if (abi::Executable* const loaded = load_from_disk(key)) {
    code.handle = own<abi::DestroyExecutable>(loaded);
  } else {
    ++counter("PluginCompile");
    const Timed timed("PluginCompileTime", Activity::Compiling);
    const abi::Sized<abi::Source> source{.fields = {text_of(stablehlo), text_of("mlir")}};
    const std::string options = compile_options(platform_, device_ids_, results);
    const abi::Compile request{handle_.get(), &source, text_of(options)};
    code.handle = own<abi::DestroyExecutable>(plugin_.call(request).executable);
    save_to_disk(key, code.handle.get());
  }
  if (std::ranges::all_of(results, &Sharding::is_set)) return code;
  const std::vector<Sharding> chosen = shardings_of_results(code.handle.get());
  require(chosen.size() == results.size(), "the plugin does not tell how it shards results");
  for (size_t index = 0; index < chosen.size(); ++index) {
    if (!results[index].is_set()) code.results[index] = chosen[index];
  }
  return code;
}

ModuleRef Client::compile(const Function& function, int64_t* footprint) {
  const std::string stablehlo = write_stablehlo(function);
  if (footprint != nullptr) *footprint += (64 << 10) + 16 * std::ssize(stablehlo);
  const std::string key = digest(stablehlo);
  std::unique_lock lock(mutex_);
  if (ModuleRef known = modules_[key].lock()) return known;
  lock.unlock();
  const auto module = std::make_shared<Module>();
  if (device_count() == 1) {
    module->code = load(stablehlo, {});
  } else {
    module->function = function;
  }
  lock.lock();
  std::erase_if(modules_, [](const auto& entry) { return entry.second.expired(); });
  modules_[key] = module;
  return module;
}

const Module::Code& Client::code_for(const Module& module, Span<Handle> arguments,
                                     Updates updates) {
  if (device_count() == 1) return module.code;
  const Partitioning wanted = partitioning_of(module.function, arguments, updates, device_count());
  std::vector<int64_t> words;
  for (const std::vector<Sharding>* list : {&wanted.parameters, &wanted.results}) {
    for (const auto& [tiles, devices] : *list) {
      words.insert(words.end(), tiles.begin(), tiles.end());
      words.insert(words.end(), devices.begin(), devices.end());
      words.push_back(-1);
    }
  }
  const std::string key(bytes_of(words));
  std::unique_lock lock(mutex_);
  if (const auto found = module.partitioned.find(key); found != module.partitioned.end())
    return found->second;
  lock.unlock();
  Module::Code code = load(write_stablehlo(module.function, wanted), wanted.results);
  lock.lock();
  return module.partitioned.try_emplace(key, std::move(code)).first->second;
}

Client::Started Client::start(const Module& module, Span<Handle> arguments, size_t result_count,
                              Span<int64_t> kept, Updates updates) {
  static std::atomic<int64_t>& count = counter("PluginExecute");
  const Module::Code& code = code_for(module, arguments, updates);
  const size_t devices = devices_.size();
  std::vector<abi::Buffer*> inputs(devices * arguments.size());
  std::vector<abi::Buffer*> outputs(devices * result_count);
  std::vector<abi::Buffer* const*> input_lists;
  std::vector<abi::Buffer**> output_lists;
  for (size_t device = 0; device < devices; ++device) {
    for (size_t index = 0; index < arguments.size(); ++index)
      inputs[device * arguments.size() + index] = arguments[index]->buffers[device].get();
    input_lists.push_back(inputs.data() + device * arguments.size());
    output_lists.push_back(outputs.data() + device * result_count);
  }
  std::vector<abi::Event*> done(devices);
  const abi::Sized<abi::ExecuteOptions> options{
      .fields = {.kept_arguments = kept.data(), .kept_argument_count = kept.size()}};
  plugin_.call(abi::Execute{code.handle.get(), &options, input_lists.data(), devices,
                            arguments.size(), output_lists.data(), done.data()});
  ++count;
  Started started{.done = own_events(std::move(done))};
  for (size_t index = 0; index < result_count; ++index) {
    Shards shards{.sharding = code.results.empty() ? Sharding() : code.results[index]};
    for (abi::Buffer** const list : output_lists) shards.buffers.push_back(own_buffer(list[index]));
    started.results.push_back(std::make_shared<const Shards>(std::move(shards)));
  }
  return started;
}

std::exception_ptr Client::wait(const Event& done) const {
  try {
    for (abi::Event* const event : *done) plugin_.call(abi::AwaitEvent{event});
    return nullptr;
  } catch (const Error&) {
    return std::current_exception();
  }
}

}  // namespace quickmatch::pjrt
