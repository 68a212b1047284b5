// The part of quickmatch._C that controls the lazy engine, and reads its metrics.
#include <pybind11/stl.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/utils/pybind.h>

#include "backend/metrics.h"
#include "bridge/device/backend_selection.h"
#include "bridge/device/generator.h"
#include "bridge/device/tensors.h"
#include "bridge/python/bindings.h"
#include "lazy/engine_lock.h"
#include "lazy/executable_cache.h"
#include "lazy/flush_policy.h"
#include "lazy/mode.h"
#include "lazy/pending_calls.h"
#include "lazy/storage_registry.h"

namespace quickmatch::bridge {
namespace {

namespace py = pybind11;

// For each name: the count, the total, and the latest (time, value) samples.
auto metric_data() {
  using Samples = std::vector<std::pair<double, double>>;
  std::map<std::string, std::tuple<int64_t, double, Samples>> all;
  for (const auto& [name, metric] : metrics()) {
    Samples samples;
    for (const auto& [when, value] : metric.samples) samples.emplace_back(when, value);
    all.emplace(name, std::tuple(metric.count, metric.total, std::move(samples)));
  }
  return all;
}

void sync(bool waits) {
  static std::atomic<int64_t>& steps = counter("MarkStep");
  ++steps;
  lazy::flush();
  if (waits) wait_for_backend();
}

bool tensor_is_pending(const at::Tensor& tensor) {
  return tensor.is_xla() && tensor.numel() > 0 && lazy::is_pending(*locate(tensor, 1).storage);
}

// False for a placeholder, and for a tensor that an error has lost. Pending calls must have run.
bool has_contents(const at::Tensor& tensor) {
  const lazy::Storage* const storage = locate(tensor, tensor.numel() > 0 ? 1 : 0).storage;
  const lazy::EngineLock lock(lazy::engine_mutex());
  return storage == nullptr || !(storage->error || storage->symbolic);
}

}  // namespace

void bind_engine(py::module_& module) {
  module.def("sync", torch::wrap_pybind_function(sync), py::arg("wait") = false);
  module.def("add_optimization_barrier", lazy::add_optimization_barrier);
  module.def("is_pending", torch::wrap_pybind_function(tensor_is_pending));
  module.def("has_contents", torch::wrap_pybind_function(has_contents));
  module.def("get_mode", [] { return name_of(lazy::mode()); });
  module.def("set_mode",
             [](std::string_view name) { lazy::mode() = parse_mode(name, "the mode"); });
  module.def("device_was_used", lazy::device_was_used);
  module.def("before_fork", lazy::pause_for_fork, py::call_guard<py::gil_scoped_release>());
  module.def("after_fork", lazy::resume_after_fork);

  py::enum_<lazy::FlushPolicy>(module, "FlushPolicy")
      .value("AS_NEEDED", lazy::FlushPolicy::AsNeeded)
      .value("AFTER_EACH_CALL", lazy::FlushPolicy::AfterEachCall)
      .value("REFUSED", lazy::FlushPolicy::Refused);
  module.def("flush_policy", lazy::flush_policy);
  module.def("set_default_flush_policy", lazy::set_default_flush_policy);
  module.def("set_thread_flush_policy", lazy::set_thread_flush_policy);
  module.def("pending_call_count", lazy::pending_call_count);
  module.def("take_digest", lazy::take_digest);

  module.def("random_state", random_state);
  module.def("set_random_state", set_random_state);
  module.def("compute_unread_results", lazy::compute_unread_results);
  module.def("cached_executables", lazy::cached_executables);
  module.def("counter", [](std::string_view name) { return counter(name).load(); });
  module.def("counters", counters);
  module.def("metrics", metric_data);
  module.def("clear_counters", clear_counters);
  module.def("clear_metrics", clear_metrics);
}

}  // namespace quickmatch::bridge
