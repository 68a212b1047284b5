// Splits a graph at its host calls and checks, into tasks for the device and tasks for the host.
#pragma once

#include <map>
#include <string>
#include <variant>
#include <vector>

#include "ir/graph.h"

namespace quickmatch::pjrt {

// A run keeps its buffers in numbered slots, with the arguments first. This is a part of one slot.
struct Slice {
  int slot;
  int64_t offset;  // in bytes
  Type type;
};

// One StableHLO module. Its parameters are the inputs, then one vector of scalars for each dtype.
struct DeviceTask {
  std::string stablehlo;
  std::vector<Slice> inputs;
  std::map<DType, std::vector<int64_t>> scalars;  // indices into the run's scalars
  std::vector<int64_t> donated;                   // the inputs whose memory the module takes over
  std::vector<Type> result_types;
  int first_result = 0;  // the results take consecutive slots
};

// A fallback or a collective.
struct HostTask {
  std::shared_ptr<const HostCall> call;
  std::vector<Slice> operands;
  int first_result = 0;
};

// Reads one bool from the device, and fails the run if it is false.
struct CheckTask {
  Slice ok;
  int32_t origin;
};

struct Task {
  std::variant<DeviceTask, HostTask, CheckTask> work;
  std::vector<int> releases;  // the slots that no later task reads
};

struct Partition {
  int argument_count = 0;
  int slot_count = 0;
  std::vector<Task> tasks;
  std::vector<Slice> outputs;
};

// Takes an unoptimized graph. A device task that precedes a host call or a check computes only
// their operands, which for a check of labels or tokens is very little. Everything else goes into
// one last device task. Only that task overwrites donated arguments, so a run that fails earlier
// leaves them intact, and the caller need not wait for the run to finish.
Partition partition_graph(Graph graph);

}  // namespace quickmatch::pjrt
