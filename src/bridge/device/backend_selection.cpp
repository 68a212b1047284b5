#include "bridge/device/backend_selection.h"

#include <ATen/Parallel.h>
#include <pybind11/stl.h>
#include <torch/csrc/Exceptions.h>

#include <atomic>
#include <cstdlib>

#include "bridge/device/process.h"
#include "bridge/python/bindings.h"
#include "cpu/backend.h"
#include "pjrt/backend.h"
#include "pjrt/selection.h"

namespace quickmatch::bridge {
namespace {

struct Started {
  pjrt::DeviceType type;
  std::shared_ptr<Backend> backend;
  std::string description;
};

std::atomic<const Started*> started = nullptr;

// Python's search path, which is set as Quickmatch is imported.
std::vector<std::filesystem::path>& packages() {
  static auto* const directories = new std::vector<std::filesystem::path>;
  return *directories;
}

pjrt::Selection selection() { return pjrt::Selection::from_environment(packages()); }

cpu::ThreadPool intra_op_pool() {
  return {[] { return at::in_parallel_region() ? 1 : at::get_num_threads(); },
          [](int count, const std::function<void(int)>& work) {
            at::parallel_for(0, count, 1, [&](int64_t begin, int64_t end) {
              for (int64_t index = begin; index < end; ++index) work(static_cast<int>(index));
            });
          }};
}

// This runs before the plugin's static destructors, which a run under way would not survive.
void finish_runs() {
  try {
    if (const Started* const running = started) running->backend->synchronize();
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): nobody will read the results
  }
}

Started start() {
  const pjrt::Selection chosen = selection();
  const std::optional<pjrt::Target> target = chosen.find_plugin();
  if (!target) return {chosen.device_type(), cpu::make_backend(intra_op_pool()), "Quickmatch"};
  for (const auto& [name, value] : chosen.plugin_variables()) {
    setenv(name.c_str(), value.c_str(), /*replace=*/0);
  }
  const std::shared_ptr<pjrt::PluginBackend> plugin = pjrt::make_backend(*target);
  std::atexit(finish_runs);
  return {chosen.device_type(), plugin, plugin->description()};
}

const Started& running() {
  if (const Started* const found = started) [[likely]] {
    return *found;
  }
  const Busy busy;
  static auto* const mutex = new std::mutex;
  const std::scoped_lock lock(*mutex);
  try {
    if (started == nullptr) started = new Started(start());
  } catch (const pjrt::BadSetting& error) {
    C10_THROW_ERROR(ValueError, error.what());
  }
  return *started;
}

std::string_view device_type() {
  const Started* const found = started;
  return name_of(found != nullptr ? found->type : selection().device_type());
}

template <typename Work>
void wait(Work work) {
  try {
    const Busy busy;
    work();
  } catch (const OutOfMemory& error) {
    C10_THROW_ERROR(OutOfMemoryError, error.what());
  }
}

}  // namespace

Backend& backend() { return *running().backend; }

bool runs_on_plugin() { return running().type != pjrt::DeviceType::Cpu; }

void download(const Buffer& buffer, int64_t offset, int64_t bytes, void* destination) {
  wait([&] { buffer.download(offset, bytes, destination); });
}

void wait_for_backend() {
  if (started != nullptr) wait([] { backend().synchronize(); });
}

void bind_selection(pybind11::module_& module) {
  pybind11::register_local_exception<pjrt::BadSetting>(module, "BadSetting", PyExc_ValueError);
  module.def("set_package_directories", [](const std::vector<std::string>& directories) {
    packages().assign(directories.begin(), directories.end());
  });
  module.def("device_type", device_type);
  module.def("check_device_type", [](std::string_view name) { pjrt::parse_device_type(name); });
  module.def("local_device_count", [] { return selection().local_device_count(); });
  module.def("backend_is_started", [] { return started != nullptr; });
  module.def("backend_description",
             torch::wrap_pybind_function([] { return running().description; }));
  module.def("wait_for_backend", torch::wrap_pybind_function(wait_for_backend));
}

}  // namespace quickmatch::bridge
