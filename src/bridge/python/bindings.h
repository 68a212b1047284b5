// The parts of quickmatch._C. Each bind_NAME is in NAME_bindings.cpp.
#pragma once

#include <pybind11/pybind11.h>

namespace quickmatch::bridge {

void bind_backend(pybind11::module_& module);
void bind_capture(pybind11::module_& module);
void bind_distributed(pybind11::module_& module);
void bind_engine(pybind11::module_& module);
void bind_memory(pybind11::module_& module);
void bind_mode(pybind11::module_& module);
void bind_observer(pybind11::module_& module);
void bind_text(pybind11::module_& module);

}  // namespace quickmatch::bridge
