// The part of quickmatch._C behind placeholders, torch.compile and the policy for cuts.
#include <pybind11/functional.h>
#include <pybind11/stl.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/utils/pybind.h>

#include "backend/settings.h"
#include "bridge/capture/borrowed_memory.h"
#include "bridge/capture/captured_function.h"
#include "bridge/capture/pending_graph.h"
#include "bridge/python/bindings.h"
#include "ir/text.h"
#include "lazy/flush_policy.h"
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

bool tensor_is_pending(const at::Tensor& tensor) {
  return tensor.is_xla() && tensor.numel() > 0 && is_pending(*locate(tensor, 1).storage);
}

}  // namespace

void bind_tools(py::module_& module) {
  using torch::wrap_pybind_function;
  module.def("placeholder", wrap_pybind_function(new_placeholder));
  module.def("graph_text", wrap_pybind_function(graph_text));
  module.def("is_pending", wrap_pybind_function(tensor_is_pending));
  module.def("bytes_in_use", bytes_in_use);
  module.def("use_cache", [](const std::string& directory, bool is_read_only) {
    use_cache(directory, is_read_only);
  });

  py::class_<Recording>(module, "Recording")
      .def(py::init<const Tensors&, const std::function<Tensors(const Tensors&)>&>())
      .def_static("key", [](const Tensors& inputs) { return py::bytes(Recording::key(inputs)); })
      .def("replay", wrap_pybind_function([](const Recording& recording, const Tensors& inputs) {
             return recording.replay(inputs);
           }));
  module.def("borrow", wrap_pybind_function(borrow));
  module.def("hand_over", wrap_pybind_function(hand_over));

  py::enum_<Cuts>(module, "Cuts")
      .value("AS_NEEDED", Cuts::AsNeeded)
      .value("AFTER_EACH_CALL", Cuts::AfterEachCall)
      .value("REFUSED", Cuts::Refused);
  module.def("cuts", cuts);
  module.def("set_default_cuts", set_default_cuts);
  module.def("set_thread_cuts", set_thread_cuts);
  module.def("take_digest", take_digest);
}

}  // namespace quickmatch::bridge
