// The part of quickmatch._C that chooses and describes the backend.
#include <pybind11/stl.h>
#include <torch/csrc/Exceptions.h>

#include "backend/settings.h"
#include "bridge/device/backend_selection.h"
#include "bridge/device/processor.h"
#include "bridge/python/bindings.h"

namespace quickmatch::bridge {

void bind_backend(pybind11::module_& module) {
  pybind11::register_local_exception<pjrt::BadSetting>(module, "BadSetting", PyExc_ValueError);
  module.def("set_package_directories", set_package_directories);
  module.def("device_type", device_type);
  module.def("check_device_type", [](std::string_view name) { pjrt::parse_device_type(name); });
  module.def("local_device_count", [] { return selection().local_device_count(); });
  module.def("uses_spmd", [] { return selection().uses_spmd(); });
  module.def("backend_is_started", backend_is_started);
  module.def("backend_description",
             torch::wrap_pybind_function([] { return backend_description(); }));
  module.def("wait_for_backend", torch::wrap_pybind_function(wait_for_backend));
  module.def("last_level_cache_bytes", last_level_cache_bytes);
  module.def("dot_instructions", [] {
    std::vector<std::string_view> names;
    for (const cpu::DotInstruction& each : cpu::dot_instructions()) names.push_back(each.name);
    return names;
  });
  module.def("use_cache", [](const std::string& directory, bool is_read_only) {
    use_cache(directory, is_read_only);
  });
}

}  // namespace quickmatch::bridge
