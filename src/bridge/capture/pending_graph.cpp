#include "bridge/capture/pending_graph.h"

#include <algorithm>

#include "ir/builder.h"
#include "lazy/subtrace.h"

namespace quickmatch::bridge {
namespace {

// A call that reads a tensor and, if it `copies`, writes it to a new one in row-major order.
std::shared_ptr<const Recipe> reading(Footprint footprint, bool copies) {
  auto recipe = std::make_shared<Recipe>(Recipe{.name = "output", .arguments = 1});
  const Type type{footprint.dtype, footprint.window.shape};
  footprint.read = true;
  recipe->tensors.push_back(std::move(footprint));
  const Value value = parameter(recipe->body.emplace(), 0, type);
  if (copies) {
    recipe->body->outputs.push_back(value.id());
    recipe->tensors.push_back({.dtype = type.dtype,
                               .window = Window::identity(type.shape),
                               .bytes = type.bytes(),
                               .dense = true,
                               .written = true});
  }
  return recipe;
}

Location locate_plain(const at::Tensor& tensor, const Footprint& footprint) {
  TORCH_CHECK(tensor.is_xla(), "expected a tensor on the xla device, but got one on ",
              tensor.device());
  TORCH_CHECK(!tensor.is_conj() && !tensor.is_neg(),
              "call resolve_conj() and resolve_neg() on a conjugated or negated view first");
  return locate(tensor, footprint.bytes);
}

const Placeholder* as_placeholder(const Slot& slot) {
  return dynamic_cast<const Placeholder*>(slot.buffer.get());
}

class GraphOfTensors {
 public:
  void add_input(const at::Tensor& tensor, int index) {
    const Footprint footprint = Geometry::of(tensor).footprint();
    Storage* const storage = locate_plain(tensor, footprint).storage;
    if (storage == nullptr) return;
    const Version version = version_of(*storage);
    TORCH_CHECK(version.seed->buffer, "input ", index,
                " is neither a placeholder nor a tensor that has its value: sync first");
    const auto is_same = [&](const Version& other) { return same_seed(version, other); };
    if (std::ranges::any_of(first_, is_same)) return;
    first_.push_back(version);
    inputs_.push_back({index, footprint});
  }

  void add_output(const at::Tensor& tensor) {
    const Footprint footprint = Geometry::of(tensor).footprint();
    const auto [storage, offset] = locate_plain(tensor, footprint);
    const Type& type = output_types_.emplace_back(footprint.dtype, footprint.window.shape);
    if (storage == nullptr) return;
    Version source = version_of(*storage);
    Version& target = first_.emplace_back(first_version(nullptr, type.bytes()));
    const SymbolicAccess accesses[] = {{&source, offset}, {&target, 0}};
    copies_.push_back(derive(reading(footprint, true), accesses, {}, -1));
  }

  PendingGraph build() {
    Trace trace = gather(copies_, first_);
    expand_replays(trace);
    for (size_t slot = inputs_.size(); slot < first_.size(); ++slot)
      trace.slots[slot].needed = true;
    declare_parameters(trace);
    std::vector<Usage> usage = usage_of(trace, trace.steps);
    for (size_t slot = 0; slot < usage.size(); ++slot) {
      usage[slot].begin = 0;
      usage[slot].end = trace.slots[slot].bytes;
    }

    TraceGraph lowered = to_graph(trace, trace.steps, usage, Route::Lowered);
    PendingGraph result{std::move(lowered.graph), {}, std::move(trace.scalars)};
    for (const TraceGraph::Input& input : lowered.inputs) {
      const Slot& slot = trace.slots[input.slot];
      result.parameters.push_back(
          {input.slot < std::ssize(inputs_) ? inputs_[input.slot].index : -1,
           as_placeholder(slot) != nullptr ? nullptr : slot.buffer});
    }
    std::vector<NodeId>& outputs = result.graph.outputs;
    for (int index = 0; index < std::ssize(output_types_); ++index) {
      if (output_types_[index].elements() > 0) continue;
      outputs.insert(outputs.begin() + index, full(result.graph, output_types_[index], 0).id());
    }
    return result;
  }

 private:
  struct Input {
    int index;
    Footprint footprint;
  };

  // A parameter takes its place and its shape from its first read.
  void declare_parameters(Trace& trace) const {
    std::vector<Step> reads;
    for (int32_t slot = 0; slot < std::ssize(trace.slots); ++slot) {
      const Placeholder* const placeholder = as_placeholder(trace.slots[slot]);
      const bool is_input = slot < std::ssize(inputs_);
      if (!is_input && placeholder == nullptr) continue;
      reads.push_back({reading(is_input ? inputs_[slot].footprint : placeholder->footprint, false),
                       static_cast<int32_t>(trace.accesses.size())});
      trace.accesses.push_back({slot, 0});
    }
    trace.steps.insert(trace.steps.begin(), reads.begin(), reads.end());
  }

  std::vector<Version> first_;  // the inputs, then a copy of each output that is not empty
  std::vector<Input> inputs_;
  std::vector<Type> output_types_;
  std::vector<CallRef> copies_;
};

}  // namespace

at::Tensor placeholder(const Geometry& geometry) {
  const Footprint footprint = geometry.footprint();
  at::Tensor tensor = blank_tensor(geometry, footprint.bytes);
  if (Storage* const storage = locate(tensor, footprint.bytes).storage) {
    // No other thread can see the storage yet.
    storage->symbolic = first_version(std::make_shared<Placeholder>(footprint), footprint.bytes);
  }
  return tensor;
}

PendingGraph pending_graph(c10::ArrayRef<at::Tensor> outputs, c10::ArrayRef<at::Tensor> inputs) {
  GraphOfTensors graph;
  for (int index = 0; index < std::ssize(inputs); ++index) graph.add_input(inputs[index], index);
  for (const at::Tensor& tensor : outputs) graph.add_output(tensor);
  return graph.build();
}

}  // namespace quickmatch::bridge
