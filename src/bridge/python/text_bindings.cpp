// The part of quickmatch._C behind HLO and StableHLO dumps, and export.
#include <ATen/ops/empty.h>
#include <pybind11/stl.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/utils/pybind.h>

#include "bridge/capture/pending_graph.h"
#include "bridge/device/transfers.h"
#include "bridge/python/bindings.h"
#include "pjrt/text.h"

namespace quickmatch::bridge {
namespace {

using Tensors = std::vector<at::Tensor>;

template <auto kWrite>
std::string text_of(const Tensors& tensors) {
  PendingGraph pending = pending_graph(tensors);
  return kWrite(std::move(pending.graph), pending.scalars);
}

// The module, and for each of its parameters an index into `inputs` or else the value that it has.
auto export_graph(const Tensors& outputs, const Tensors& inputs) {
  PendingGraph pending = pending_graph(outputs, inputs);
  const Graph& graph = pending.graph;
  std::vector<std::variant<int, at::Tensor>> parameters(pending.parameters.size());
  for (NodeId id = 0; id < graph.size(); ++id) {
    const Node& node = graph[id];
    TORCH_CHECK(node.op != Op::Call, "cannot export ", graph.host_call(node.ints[0])->name,
                ": it runs on the host, and has no StableHLO");
    if (node.op != Op::Parameter) continue;
    const auto& [input, buffer] = pending.parameters[node.ints[0]];
    parameters[node.ints[0]] = input;
    if (input >= 0) continue;
    TORCH_CHECK(buffer, "cannot export: the result depends on a placeholder of type ", node.type,
                " that is neither an input nor a weight of the model");
    const at::Tensor value =
        at::empty(at::IntArrayRef(node.type.shape), to_scalar_type(node.type.dtype));
    download(*buffer, 0, node.type.bytes(), value.mutable_data_ptr());
    parameters[node.ints[0]] = value;
  }
  return std::pair(pjrt::stablehlo_text(std::move(pending.graph), pending.scalars), parameters);
}

}  // namespace

void bind_text(pybind11::module_& module) {
  using torch::wrap_pybind_function;
  module.def("hlo_text", wrap_pybind_function(text_of<pjrt::hlo_text>));
  module.def("stablehlo_text", wrap_pybind_function(text_of<pjrt::stablehlo_text>));
  module.def("export_graph", wrap_pybind_function(export_graph));
}

}  // namespace quickmatch::bridge
