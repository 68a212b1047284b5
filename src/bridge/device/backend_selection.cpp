#include "bridge/device/backend_selection.h"

#include <ATen/Parallel.h>

#include <atomic>
#include <cstdlib>

#include "bridge/device/host_allocator.h"
#include "bridge/device/processor.h"
#include "cpu/backend.h"
#include "cpu/runtime/suspended_runs.h"
#include "pjrt/backend.h"

namespace quickmatch::bridge {
namespace {

struct Started {
  pjrt::DeviceType type;
  std::shared_ptr<Backend> backend;
  std::string description;
};

std::atomic<const Started*> started = nullptr;

// Where to look for PJRT plugins: Python's search path, which is set when Quickmatch is imported.
std::vector<std::filesystem::path>& packages() {
  static auto* const directories = new std::vector<std::filesystem::path>;
  return *directories;
}

cpu::ThreadPool intra_op_pool() {
  return {[] { return at::in_parallel_region() ? 1 : at::get_num_threads(); },
          [](int count, const std::function<void(int)>& work) {
            at::parallel_for(0, count, 1, [&](int64_t begin, int64_t end) {
              for (int64_t index = begin; index < end; ++index) work(static_cast<int>(index));
            });
          }};
}

// This runs before the plugin's static destructors, which would crash a run in progress.
void finish_runs() {
  try {
    if (const Started* const running = started) running->backend->synchronize();
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): nobody will read the results
  }
}

Started start() {
  const pjrt::Selection chosen = selection();
  const std::optional<pjrt::Target> target = chosen.find_plugin();
  const auto warn = [](const std::string& message) { TORCH_WARN(message); };
  const std::shared_ptr<Backend> own = cpu::make_backend(intra_op_pool(), host_target(), warn);
  pad_cpu_allocations();
  if (!target) return {chosen.device_type(), own, "Quickmatch"};
  for (const auto& [name, value] : chosen.plugin_variables()) {
    setenv(name.c_str(), value.c_str(), /*replace=*/0);
  }
  const std::shared_ptr<pjrt::PluginBackend> plugin = pjrt::make_backend(*target, own);
  std::atexit(finish_runs);
  return {chosen.device_type(), plugin, plugin->description()};
}

const Started& running() {
  if (const Started* const found = started) [[likely]] {
    return *found;
  }
  const lazy::BlockingScope blocking;
  static auto* const mutex = new std::mutex;
  const std::scoped_lock lock(*mutex);
  try {
    if (started == nullptr) started = new Started(start());
  } catch (const pjrt::BadSetting& error) {
    C10_THROW_ERROR(ValueError, error.what());
  }
  return *started;
}

}  // namespace

Backend& backend() { return *running().backend; }

bool runs_on_plugin() { return running().type != pjrt::DeviceType::Cpu; }

void wait_for_backend() {
  if (!backend_is_started() || (!runs_on_plugin() && !cpu::has_suspended_runs())) return;
  with_backend([](Backend& each) { each.synchronize(); });
}

bool backend_is_started() { return started != nullptr; }

const std::string& backend_description() { return running().description; }

std::string_view device_type() {
  const Started* const found = started;
  return name_of(found != nullptr ? found->type : selection().device_type());
}

pjrt::Selection selection() { return pjrt::Selection::from_environment(packages()); }

void set_package_directories(const std::vector<std::string>& directories) {
  packages().assign(directories.begin(), directories.end());
}

}  // namespace quickmatch::bridge
