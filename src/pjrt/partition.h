// Cuts a graph into programs for the device and steps for the host.
#pragma once

#include <map>
#include <string>
#include <variant>
#include <vector>

#include "ir/graph.h"

namespace quickmatch::pjrt {

// A run keeps its values in numbered slots, the arguments first. This is some bytes of one.
struct Place {
  int slot;
  int64_t offset;
  Type type;
};

// One program for the device. Its parameters are the inputs, then a vector of each type of scalar.
struct Stage {
  std::string stablehlo;
  std::vector<Place> inputs;
  std::map<DType, std::vector<int64_t>> scalars;  // which of the run's they are
  std::vector<int64_t> donated;                   // the inputs that it consumes
  std::vector<Type> result_types;
  int first_result = 0;  // the results take consecutive slots
};

struct HostStep {
  std::shared_ptr<const HostCall> call;
  std::vector<Place> operands;
  int first_result = 0;
};

struct HostCheck {
  Place ok;
  int32_t origin;
};

struct Step {
  std::variant<Stage, HostStep, HostCheck> work;
  std::vector<int> releases;  // the slots that nothing later reads
};

struct Plan {
  int argument_count = 0;
  int slot_count = 0;
  std::vector<Step> steps;
  std::vector<Place> outputs;
};

// Takes a graph straight from the builder. A stage before a call or a check computes only what
// those need, which for a check on labels or tokens is next to nothing. All the rest is one last
// stage. Only that one consumes arguments, so a run is a transaction and need not be waited for.
Plan make_plan(Graph graph);

}  // namespace quickmatch::pjrt
