// What quickmatch.distributed uses of the extension.
#include <pybind11/chrono.h>
#include <pybind11/stl.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/utils/pybind.h>

#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "bridge/device/geometry.h"
#include "bridge/distributed/record_collective.h"
#include "bridge/distributed/sharding.h"
#include "bridge/python/bindings.h"
#include "lazy/embedder.h"
#include "lazy/engine_lock.h"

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
                           {.kind = CollectiveSpec::Kind::AllReduce,
                            .description = describe("all_reduce", op, operand, note),
                            .reduction = parse_reduction(op)},
                           operand, timeout);
}

at::Tensor broadcast(Communicator& self, const at::Tensor& operand, int root,
                     const std::string& note, Seconds timeout) {
  return record_collective(self, "broadcast",
                           {.kind = CollectiveSpec::Kind::Broadcast,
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

// A receiver's operand gives only the type and the size that it expects.
at::Tensor message(Communicator& self, const at::Tensor& operand, bool is_sent, int peer,
                   const std::string& channel, Seconds timeout) {
  return record_collective(
      self, is_sent ? "send" : "recv",
      {.kind = is_sent ? CollectiveSpec::Kind::Send : CollectiveSpec::Kind::Receive,
       .description = describe("message", "", operand, join_text('[', operand.numel(), ']')),
       .root = peer,
       .channel = channel},
      operand, timeout);
}

HealthMonitor* make_monitor(c10d::Store& store, int rank, int size, double heartbeat_timeout) {
  const lazy::BlockingScope blocking;
  return new HealthMonitor(store, rank, size, Seconds(heartbeat_timeout));
}

void report(HealthMonitor& monitor, const std::string& cause) {
  const lazy::BlockingScope blocking;
  monitor.report(cause);
}

Communicator* make_communicator(HealthMonitor& monitor, std::string name, std::vector<int> ranks,
                                py::function connect) {
  return new Communicator(monitor, std::move(name), std::move(ranks),
                          [connect = std::move(connect)] {
                            const py::gil_scoped_acquire lock;
                            return connect().cast<c10::intrusive_ptr<c10d::Backend>>();
                          });
}

void leave(HealthMonitor& monitor, const std::vector<Communicator*>& communicators) {
  try {
    const lazy::BlockingScope blocking;
    Communicator::leave(monitor, communicators);
  } catch (const lazy::Interrupted& interrupted) {
    std::rethrow_exception(interrupted.cause);
  }
}

void shard_over(const at::Tensor& tensor, const Counts& tiles, const Counts& devices) {
  shard(tensor, {to_dims(tiles), to_dims(devices)});
}

std::tuple<Counts, Counts, Counts> placement_as_lists(const at::Tensor& tensor) {
  const auto list = [](DimsRef numbers) { return Counts(numbers.begin(), numbers.end()); };
  const auto [sharding, bytes] = placement_of(tensor);
  return {list(sharding.tiles), list(sharding.devices), list(bytes)};
}

}  // namespace

void bind_distributed(py::module_& module) {
  using torch::wrap_pybind_function;
  register_distributed_kernels();
  py::class_<HealthMonitor, std::unique_ptr<HealthMonitor, py::nodelete>>(module, "HealthMonitor")
      .def(py::init(&make_monitor))
      .def("report", report);
  py::class_<Communicator, std::unique_ptr<Communicator, py::nodelete>>(module, "Communicator")
      .def(py::init(&make_communicator))
      .def("all_reduce", wrap_pybind_function(all_reduce))
      .def("broadcast", wrap_pybind_function(broadcast))
      .def("open_mailbox", &Communicator::open_mailbox)
      .def("message", wrap_pybind_function(message))
      .def("exchange", wrap_pybind_function(exchange));
  module.def("run_pending_collectives", wrap_pybind_function(run_pending_collectives));
  module.def("spmd_device_count", wrap_pybind_function(spmd_device_count));
  module.def("shard", wrap_pybind_function(shard_over));
  module.def("placement_of", wrap_pybind_function(placement_as_lists));
  module.def("leave", wrap_pybind_function(leave));
}

}  // namespace quickmatch::bridge
