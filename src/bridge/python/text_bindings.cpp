// The part of quickmatch._C behind HLO and StableHLO dumps, and export.
#include <ATen/ops/empty.h>
#include <pybind11/stl.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/utils/pybind.h>

#include "bridge/capture/pending_graph.h"
#include "bridge/device/transfers.h"
#include "bridge/python/bindings.h"
#include "ir/builder.h"
#include "pjrt/text.h"
#include "pjrt/text/dynamic_shapes.h"
#include "pjrt/text/loops.h"
#include "pjrt/text/writers.h"

namespace quickmatch::bridge {
namespace {

using Tensors = std::vector<at::Tensor>;

template <pjrt::Dialect kDialect>
std::string text_of(const Tensors& tensors) {
  PendingGraph pending = pending_graph(tensors);
  return pjrt::module_text(std::move(pending.graph), pending.scalars, kDialect);
}

// A module cannot throw. So if the graph has checks, it gets a last result that says whether they
// all passed, and if not, its float results are NaN. Returns whether it has any.
bool return_checks(Graph& graph) {
  Value is_valid;
  for (NodeId id = 0, size = graph.size(); id < size; ++id) {
    if (graph[id].op != Op::Check) continue;
    const Value passed(graph, graph[id].operands[0]);
    is_valid = is_valid ? is_valid & passed : passed;
  }
  if (!is_valid) return false;
  for (NodeId& output : graph.outputs) {
    const Value value(graph, output);
    if (!is_float(value.dtype())) continue;
    const Value nan = full(graph, value.type(), std::numeric_limits<double>::quiet_NaN());
    output = where(is_valid, value, nan).id();
  }
  graph.outputs.push_back(is_valid.id());
  return true;
}

// The module; for each of its parameters, an index into `inputs` or else the value that it has;
// and whether its last result is that of its checks.
auto export_graph(const Tensors& outputs, const Tensors& inputs, bool is_sample) {
  PendingGraph pending = pending_graph(outputs, inputs);
  const Graph& graph = pending.graph = pjrt::close_loops(pending.graph);
  std::vector<std::variant<int, at::Tensor>> parameters(pending.parameters.size());
  for (NodeId id = 0; id < graph.size(); ++id) {
    const Node& node = graph[id];
    TORCH_CHECK(node.op != Op::Call || pjrt::loop_body(graph, node) != nullptr, "cannot export ",
                graph.host_call(node.ints[0])->name, ": it runs on the host, and has no StableHLO");
    TORCH_CHECK(node.op != Op::RandomBits,
                "cannot export a model that draws random numbers, since every call would get the "
                "same ones. Call eval() to turn dropout off, or pass the noise as an input");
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
  const bool has_checks = return_checks(pending.graph);
  return std::tuple(
      pjrt::to_function(std::move(pending.graph), pending.scalars, pjrt::Dialect::StableHlo,
                        is_sample ? pjrt::Shapes::Sample : pjrt::Shapes::Fixed),
      parameters, has_checks);
}

}  // namespace

void bind_text(pybind11::module_& module) {
  using torch::wrap_pybind_function;
  module.def("hlo_text", wrap_pybind_function(text_of<pjrt::Dialect::Hlo>));
  module.def("stablehlo_text", wrap_pybind_function(text_of<pjrt::Dialect::StableHlo>));
  module.def("cuda_text", wrap_pybind_function(text_of<pjrt::Dialect::Cuda>));
  pybind11::class_<pjrt::Function>(module, "Function")
      .def("stablehlo", [](const pjrt::Function& main) { return pjrt::write_stablehlo(main); });
  module.def("dynamic_stablehlo", [](const std::vector<pjrt::Function>& samples) {
    return pjrt::write_dynamic_stablehlo(samples);
  });
  module.def("export_graph", wrap_pybind_function(export_graph));
}

}  // namespace quickmatch::bridge
