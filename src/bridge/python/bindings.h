// The parts of quickmatch._C that have files of their own.
#pragma once

#include <pybind11/pybind11.h>

namespace quickmatch::bridge {

void bind_distributed(pybind11::module_& module);  // distributed/bindings.cpp
void bind_tools(pybind11::module_& module);        // tool_bindings.cpp
void bind_watcher(pybind11::module_& module);      // python_watcher.cpp
void bind_selection(pybind11::module_& module);    // selection.cpp
void bind_text(pybind11::module_& module);         // text_bindings.cpp

}  // namespace quickmatch::bridge
