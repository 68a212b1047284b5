// What quickmatch.distributed uses of the extension.
#include <pybind11/chrono.h>
#include <pybind11/stl.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/utils/pybind.h>

#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "bridge/device/process.h"
#include "bridge/distributed/collective.h"
#include "bridge/distributed/record_collective.h"
#include "bridge/python/bindings.h"
#include "lazy/recovery.h"

namespace quickmatch::bridge {
namespace {

namespace py = pybind11;
using Counts = std::vector<int64_t>;

Reduction parse_reduction(const std::string& name) {
  constexpr std::string_view kNames[] = {"", "sum", "mul", "min", "max", "and", "or", "xor"};
  const auto* const found = std::ranges::find(kNames, name);
  TORCH_CHECK_VALUE(found != std::end(kNames), "there is no reduction '", name, "'");
  return static_cast<Reduction>(found - kNames);
}

// Such as: all_reduce(sum) of Float [2, 3]
std::string describe(const std::string& name, const std::string& op, const at::Tensor& operand,
                     const std::string& note) {
  return join_text(name, op.empty() ? "" : "(" + op + ")", " of ", operand.scalar_type(), " ",
                   note);
}

at::Tensor all_reduce(Communicator& self, const at::Tensor& operand, const std::string& op,
                      const std::string& note, Seconds timeout) {
  return record_collective(self, "all_reduce",
                           {.kind = Plan::Kind::AllReduce,
                            .description = describe("all_reduce", op, operand, note),
                            .reduction = parse_reduction(op)},
                           operand, timeout);
}

at::Tensor broadcast(Communicator& self, const at::Tensor& operand, int root,
                     const std::string& note, Seconds timeout) {
  return record_collective(self, "broadcast",
                           {.kind = Plan::Kind::Broadcast,
                            .description = describe("broadcast", "", operand, note),
                            .root = root},
                           operand, timeout);
}

at::Tensor exchange(Communicator& self, const std::string& name, const at::Tensor& operand,
                    const Counts& starts, const Counts& sends, const Counts& receives,
                    const std::string& op, const std::string& note, Seconds timeout) {
  return record_collective(self, name,
                           {.description = describe(name, op, operand, note),
                            .reduction = parse_reduction(op),
                            .starts = starts,
                            .sends = sends,
                            .receives = receives},
                           operand, timeout);
}

Watch* make_watch(c10d::Store& store, int rank, int size, double patience) {
  const Busy busy;
  return new Watch(store, rank, size, Seconds(patience));
}

void report(Watch& watch, const std::string& cause) {
  const Busy busy;
  watch.report(cause);
}

Communicator* make_communicator(Watch& watch, std::string name, std::vector<int> ranks,
                                py::function connect) {
  return new Communicator(watch, std::move(name), std::move(ranks), [connect = std::move(connect)] {
    const py::gil_scoped_acquire lock;
    return connect().cast<c10::intrusive_ptr<c10d::Backend>>();
  });
}

void leave(Watch& watch, const std::vector<Communicator*>& communicators) {
  try {
    const Busy busy;
    Communicator::leave(watch, communicators);
  } catch (const Interrupted& interrupted) {
    std::rethrow_exception(interrupted.cause);
  }
}

}  // namespace

void bind_distributed(py::module_& module) {
  using torch::wrap_pybind_function;
  register_distributed_kernels();
  py::class_<Watch, std::unique_ptr<Watch, py::nodelete>>(module, "Watch")
      .def(py::init(&make_watch))
      .def("report", report);
  py::class_<Communicator, std::unique_ptr<Communicator, py::nodelete>>(module, "Communicator")
      .def(py::init(&make_communicator))
      .def("all_reduce", wrap_pybind_function(all_reduce))
      .def("broadcast", wrap_pybind_function(broadcast))
      .def("exchange", wrap_pybind_function(exchange));
  module.def("run_pending_collectives", wrap_pybind_function(run_pending_collectives));
  module.def("leave", wrap_pybind_function(leave));
}

}  // namespace quickmatch::bridge
