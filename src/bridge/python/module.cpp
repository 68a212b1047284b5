// quickmatch._C: importing it registers the device.
#include <ATen/CPUGeneratorImpl.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>
#include <torch/csrc/Generator.h>

#include <set>

#include "bridge/device/processor.h"
#include "bridge/dispatch/operators.h"
#include "bridge/python/bindings.h"
#include "bridge/python/torch_embedder.h"
#include "bridge/registration.h"
#include "lazy/mode.h"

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

void define(pybind11::module_& module) {
  lazy::mode();  // refuses a bad setting before anything is registered
  if (!settings().dot_instruction.empty()) host_target();  // likewise
  lazy::set_embedder(torch_embedder());
  replace_default_generator();
  const pybind11::object generator = pybind11::module_::import("torch").attr("default_generator");
  reinterpret_cast<THPGenerator*>(generator.ptr())->cdata = at::detail::getDefaultCPUGenerator();
  const pybind11::object stub =
      pybind11::module_::import("sys").attr("modules").attr("get")("quickmatch_autoload._stub");
  register_device(!stub.is_none() && stub.attr("stands_in").cast<bool>());
  register_allocation_kernels();
  register_view_kernels();
  register_copy_kernels();
  register_view_autograd();
  register_linear_autograd();
  register_recurrent_layers();
  register_attention();
  register_grouped_mm();
  register_histc();
  register_fft();
  register_autocast();
  register_own_operators();
  register_sparse_kernels();
  // Until here, the stub has made other threads that use the device wait for this import.
  if (!stub.is_none()) stub.attr("withdraw")();
  register_operator_kernels();
  install_process_hooks();

  module.def("lowered_operations", lowered_operation_names);
  bind_distributed(module);
  bind_capture(module);
  bind_engine(module);
  bind_memory(module);
  bind_mode(module);
  bind_observer(module);
  bind_backend(module);
  bind_text(module);
}

}  // namespace
}  // namespace quickmatch::bridge

PYBIND11_MODULE(_C, module) { quickmatch::bridge::define(module); }
