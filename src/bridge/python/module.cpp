// quickmatch._C: importing it registers the device.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>
#include <torch/csrc/Exceptions.h>

#include <set>

#include "backend/metrics.h"
#include "bridge/device/process.h"
#include "bridge/dispatch/operators.h"
#include "bridge/python/bindings.h"
#include "bridge/registration.h"
#include "lazy/executable_cache.h"
#include "lazy/mode.h"
#include "lazy/scheduler.h"

namespace quickmatch::bridge {
namespace {

// Each registered lowering, with the ATen operators that it serves.
auto lowered_operation_names() {
  std::map<std::string, std::set<std::string>> names;
  for (const lowering::Lowering& each : lowering::lowerings()) names.try_emplace(each.name);
  for (const auto& [handle, lowering] : lowered_operators()) {
    names[lowering->name].insert(c10::toString(handle.operator_name()));
  }
  return names;
}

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

void sync() {
  static std::atomic<int64_t>& steps = counter("MarkStep");
  ++steps;
  flush();
}

void define(pybind11::module_& module) {
  mode();  // refuses a bad setting before anything is registered
  register_device();
  register_storage_kernels();
  register_view_autograd();
  register_linear_autograd();
  register_lstm();
  register_redirects();
  register_autocast();
  register_own_operators();
  register_operator_kernels();
  install_process_hooks();

  module.def("sync", torch::wrap_pybind_function(sync));
  module.def("get_mode", [] { return name_of(mode()); });
  module.def("set_mode", [](std::string_view name) { mode() = parse_mode(name, "the mode"); });
  module.def("device_was_used", device_was_used);
  module.def("before_fork", before_fork);
  module.def("after_fork", after_fork);
  module.def("lowered_operations", lowered_operation_names);
  module.def("cached_executables", cached_executables);
  module.def("counters", counters);
  module.def("metrics", metric_data);
  module.def("clear_counters", clear_counters);
  module.def("clear_metrics", clear_metrics);
  bind_distributed(module);
  bind_tools(module);
  bind_watcher(module);
  bind_selection(module);
  bind_text(module);
}

}  // namespace
}  // namespace quickmatch::bridge

PYBIND11_MODULE(_C, module) { quickmatch::bridge::define(module); }
