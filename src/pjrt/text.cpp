#include "pjrt/text.h"

#include "pjrt/text/decompose.h"
#include "pjrt/text/loops.h"
#include "pjrt/text/translate.h"
#include "pjrt/text/writers.h"
#include "support/errors.h"

namespace quickmatch::pjrt {

Function to_function(Graph graph, std::span<const int64_t> scalars, Dialect dialect,
                     Shapes shapes) {
  graph = close_loops(graph);
  std::vector<Type> parameters;
  for (NodeId id = 0; id < graph.size(); ++id) {
    Node& node = graph[id];
    if (node.op == Op::Parameter) {
      if (node.ints[0] >= std::ssize(parameters)) parameters.resize(node.ints[0] + 1);
      parameters[node.ints[0]] = node.type;
    } else if (node.op == Op::Scalar) {
      require(node.ints[0] < std::ssize(scalars), "scalar ", node.ints[0], " is missing");
      node = {Op::Constant, node.type, {}, {scalars[node.ints[0]]}};
    } else if (node.op == Op::Check) {
      node = {Op::Constant, node.type, {}, {1}};
    }
  }
  Function main;
  const Terms arguments = main.add_parameters(parameters);
  main.finish(translate(decompose(std::move(graph), dialect, shapes), main, arguments));
  return main;
}

std::string module_text(Graph graph, std::span<const int64_t> scalars, Dialect dialect) {
  const Function main = to_function(std::move(graph), scalars, dialect, Shapes::Fixed);
  return dialect == Dialect::Hlo ? write_hlo(main) : write_stablehlo(main);
}

}  // namespace quickmatch::pjrt
