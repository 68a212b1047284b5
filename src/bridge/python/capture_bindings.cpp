// The part of quickmatch._C behind placeholders and torch.compile.
#include <pybind11/functional.h>
#include <pybind11/stl.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/utils/pybind.h>

#include "bridge/capture/borrowed_memory.h"
#include "bridge/capture/captured_function.h"
#include "bridge/capture/pending_graph.h"
#include "bridge/python/bindings.h"
#include "ir/text.h"
#include "passes/dead_code.h"

namespace quickmatch::bridge {
namespace {

namespace py = pybind11;
using Tensors = std::vector<at::Tensor>;

at::Tensor new_placeholder(at::ScalarType type, const std::vector<int64_t>& sizes,
                           const std::vector<int64_t>& strides) {
  TORCH_CHECK(sizes.size() == strides.size() && !c10::isQIntType(type),
              "a placeholder is a dense tensor, with a stride for each dimension");
  return placeholder({type, to_dims(sizes), to_dims(strides)});
}

std::string graph_text(const Tensors& tensors) {
  return print(remove_dead_code(pending_graph(tensors).graph));
}

}  // namespace

void bind_capture(py::module_& module) {
  using torch::wrap_pybind_function;
  module.def("placeholder", wrap_pybind_function(new_placeholder));
  module.def("graph_text", wrap_pybind_function(graph_text));

  py::class_<CapturedFunction>(module, "CapturedFunction")
      .def(py::init<const Tensors&, const std::function<Tensors(const Tensors&)>&>())
      .def_static("key",
                  [](const Tensors& inputs) { return py::bytes(CapturedFunction::key(inputs)); })
      .def("is_repeatable", &CapturedFunction::is_repeatable)
      .def("replay",
           wrap_pybind_function([](const CapturedFunction& recording, const Tensors& inputs) {
             return recording.replay(inputs);
           }))
      .def("repeat", wrap_pybind_function([](const CapturedFunction& body, const Tensors& inputs) {
             body.repeat(inputs);
           }));
  module.def("borrow", wrap_pybind_function(borrow));
  module.def("watch_for_writes", wrap_pybind_function(watch_for_writes));
  module.def("is_watched", wrap_pybind_function(is_watched));
  module.def("hand_over", wrap_pybind_function(hand_over));
}

}  // namespace quickmatch::bridge
