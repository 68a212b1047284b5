#include "lazy/trace/to_graph.h"

#include <algorithm>
#include <numeric>

#include "ir/builder.h"
#include "lazy/trace/moving_window.h"
#include "lazy/trace/symbolic_values.h"

namespace quickmatch::lazy {
namespace {

// The type of the array of `bytes` that `footprint` is most likely a part of. Any shape would be
// correct, but with this one a whole tensor needs no view, and a slice is a plain slice.
Type array_around(const Footprint& footprint, int64_t bytes) {
  if (bytes % size_of(footprint.dtype) != 0) return {DType::U8, {bytes}};
  const Window& window = footprint.window;
  const bool whole = footprint.dense && footprint.bytes == bytes;
  Type type{footprint.dtype, {}};
  int64_t rest = bytes / size_of(footprint.dtype);
  for (const int64_t axis : memory_order(window)) {
    const int64_t stride = window.strides[axis];
    if (whole) {
      type.shape.push_back(window.shape[axis]);
    } else if (window.shape[axis] > 1 && stride > 1 && stride < rest && rest % stride == 0) {
      type.shape.push_back(rest / stride);
      rest = stride;
    }
  }
  if (!whole) type.shape.push_back(rest);
  return type;
}

Value as_bytes(Value x) { return bitcast(x, {DType::U8, {x.type().bytes()}}); }

Window run_of(int64_t first, int64_t count) { return {{count}, {1}, first}; }

Window moved(const Footprint& footprint, int64_t offset) {
  Window window = footprint.window;
  window.offset = offset / size_of(footprint.dtype);
  return window;
}

// A range of the bytes of `contents`, in its own element type if the range is aligned for that.
Value byte_range(Value contents, int64_t offset, int64_t bytes) {
  if (bytes == contents.type().bytes()) return contents;
  const int64_t size = size_of(contents.dtype());
  if (offset % size != 0 || bytes % size != 0) {
    return view(as_bytes(contents), run_of(offset, bytes));
  }
  return view(contents, run_of(offset / size, bytes / size));
}

Value retyped(Value x, DType dtype) {
  if (x.dtype() == dtype) return x;
  if (size_of(x.dtype()) == size_of(dtype)) return bitcast(x, {dtype, x.shape()});
  return bitcast(x, {dtype, {x.type().bytes() / size_of(dtype)}});
}

// With elements of the tensor's size. As bools, the other bytes would lose their values.
Value in_units_of(Value contents, const Footprint& footprint) {
  if (size_of(contents.dtype()) == size_of(footprint.dtype)) return contents;
  return retyped(contents, footprint.dtype == DType::Bool ? DType::U8 : footprint.dtype);
}

bool lines_up(Value contents, const Footprint& footprint, int64_t offset) {
  const int64_t size = size_of(footprint.dtype);
  return size == size_of(contents.dtype()) && offset % size == 0;
}

Value read(Value contents, const Footprint& footprint, int64_t offset) {
  if (lines_up(contents, footprint, offset)) {
    return retyped(view(contents, moved(footprint, offset)), footprint.dtype);
  }
  const Value range = byte_range(contents, offset, footprint.bytes);
  return view(retyped(range, footprint.dtype), footprint.window);
}

Value overwritten(Value contents, const Footprint& footprint, int64_t offset, Value part) {
  if (lines_up(contents, footprint, offset)) {
    return update(contents, retyped(part, contents.dtype()), moved(footprint, offset));
  }
  const Value range = in_units_of(byte_range(contents, offset, footprint.bytes), footprint);
  const Value changed = update(range, retyped(part, range.dtype()), footprint.window);
  return update(as_bytes(contents), as_bytes(changed), run_of(offset, footprint.bytes));
}

Value read(Value contents, const Footprint& footprint, const MovingWindow& window) {
  return retyped(window.read(in_units_of(contents, footprint)), footprint.dtype);
}

Value overwritten(Value contents, const Footprint& footprint, const MovingWindow& window,
                  Value part) {
  const Value all = in_units_of(contents, footprint);
  return window.written(all, retyped(part, all.dtype()));
}

// As HostCall::loop_body, or null if a call in it needs the host.
std::shared_ptr<const Graph> loop_body_of(const CallSpec& loop) {
  Trace body = *loop.loop_body;
  std::vector<Usage> usage = usage_of(body, body.calls);
  for (size_t slot = 0; slot < loop.tensors.size(); ++slot) {
    body.slots[slot].buffer = std::make_shared<Placeholder>(loop.tensors[slot]);
    usage[slot].begin = 0;
    usage[slot].end = body.slots[slot].bytes;
    usage[slot].donated = usage[slot].written;
  }
  TraceGraph lowered = to_graph(body, body.calls, usage, Route::Lowered);
  for (NodeId id = 0; id < lowered.graph.size(); ++id) {
    Node& node = lowered.graph[id];
    if (node.op == Op::Call && !lowered.graph.host_call(node.ints[0])->loop_body) return nullptr;
    if (node.op == Op::Parameter) node.ints = {lowered.inputs[node.ints[0]].slot, 0};
  }
  return std::make_shared<const Graph>(std::move(lowered.graph));
}

class Builder {
 public:
  Builder(const Trace& trace, std::span<const Usage> usage, std::span<const int32_t> moving)
      : trace_(trace), usage_(usage), moving_(moving), contents_(trace.slots.size()) {
    result_.offset_multiples.resize(moving.size(), 1);
  }

  TraceGraph build(Calls calls, Route route) && {
    std::optional<bool> allows_tf32;
    for (const TracedCall& call : calls) {
      ++graph().current_origin;
      const CallSpec& spec = *call.spec;
      graph().numerics.is_reproducible |= spec.is_reproducible;
      if (spec.allows_tf32) allows_tf32 = allows_tf32.value_or(true) && *spec.allows_tf32;
      if (uses_body(spec, route)) {
        inline_body(call);
      } else {
        call_fallback(call, route);
      }
    }
    graph().numerics.allows_tf32 = allows_tf32.value_or(false);
    for (int32_t slot = 0; slot < std::ssize(contents_); ++slot) {
      if (!usage_[slot].written || !trace_.slots[slot].needed) continue;
      graph().outputs.push_back(contents_[slot].id());
      result_.outputs.push_back(slot);
    }
    return std::move(result_);
  }

 private:
  // The value that holds a tensor, and the byte at which the tensor starts there.
  struct Source {
    Value contents;
    int64_t offset;
  };

  Graph& graph() { return result_.graph; }

  Value add_input(TraceGraph::Input input, Type type, bool donated) {
    result_.inputs.push_back(input);
    return parameter(graph(), std::ssize(result_.inputs) - 1, std::move(type), donated);
  }

  Source source(const TracedCall& call, int tensor) {
    const Footprint& footprint = call.spec->tensors[tensor];
    const int32_t index = call.first_ref + tensor;
    const auto [number, offset] = trace_.refs[index];
    const Slot& slot = trace_.slots[number];
    const Usage& usage = usage_[number];
    if (!usage.written && (!slot.buffer || usage.has_dynamic_offsets)) {
      Type type = array_around(footprint, footprint.bytes);
      if (!slot.buffer) return {full(graph(), type, 0), 0};
      return {add_input({number, index}, std::move(type), false), 0};
    }
    Value& contents = contents_[number];
    if (!contents) {
      Type type = array_around(footprint, usage.written ? slot.bytes : usage.end - usage.begin);
      contents = slot.buffer ? add_input({number}, std::move(type), usage.donated)
                             : full(graph(), type, 0);
    }
    return {contents, usage.written ? offset : offset - usage.begin};
  }

  // `whole_span` takes in the gaps between the tensor's elements too.
  std::optional<MovingWindow> moving_window(const TracedCall& call, int tensor,
                                            bool whole_span = false) {
    const int32_t index = call.first_ref + tensor;
    const auto found = std::ranges::lower_bound(moving_, index);
    if (found == moving_.end() || *found != index) return std::nullopt;
    const int64_t ordinal = found - moving_.begin();
    const Footprint& footprint = call.spec->tensors[tensor];
    const auto [slot, offset] = trace_.refs[index];
    const int64_t size = size_of(footprint.dtype);
    const Value bytes = scalar(graph(), std::ssize(trace_.scalars) + ordinal, DType::I64);
    MovingWindow window(
        whole_span ? run_of(offset / size, footprint.bytes / size) : moved(footprint, offset),
        trace_.slots[slot].bytes / size, bytes / size);
    int64_t& multiple = result_.offset_multiples[ordinal];
    multiple = std::lcm(multiple, window.run_length() * size);
    return window;
  }

  Value load(const TracedCall& call, int tensor) {
    const Footprint& footprint = call.spec->tensors[tensor];
    if (footprint.bytes == 0) return full(graph(), {footprint.dtype, footprint.window.shape}, 0);
    const auto [contents, offset] = source(call, tensor);
    const std::optional<MovingWindow> window = moving_window(call, tensor);
    return window ? read(contents, footprint, *window) : read(contents, footprint, offset);
  }

  bool fills_storage(const TracedCall& call, int tensor) const {
    const Footprint& footprint = call.spec->tensors[tensor];
    const TensorRef& ref = trace_.refs[call.first_ref + tensor];
    return footprint.dense && footprint.bytes == trace_.slots[ref.slot].bytes;
  }

  Value& contents_of(const TracedCall& call, int tensor) {
    const int32_t slot = trace_.refs[call.first_ref + tensor].slot;
    // A donated buffer becomes a parameter even if it is not read, so that its memory is reused.
    if (usage_[slot].donated && !contents_[slot]) source(call, tensor);
    return contents_[slot];
  }

  void store(const TracedCall& call, int tensor, Value value) {
    const Footprint& footprint = call.spec->tensors[tensor];
    if (footprint.bytes == 0) return;
    if (!fills_storage(call, tensor)) {
      const auto [contents, offset] = source(call, tensor);
      const std::optional<MovingWindow> window = moving_window(call, tensor);
      value = window ? overwritten(contents, footprint, *window, value)
                     : overwritten(contents, footprint, offset, value);
    } else if (!footprint.window.is_contiguous()) {
      value = permute(value, memory_order(footprint.window));
    }
    contents_of(call, tensor) = value;
  }

  void inline_body(const TracedCall& call) {
    const CallSpec& spec = *call.spec;
    const Graph& body = *spec.body;
    renamed_.resize(body.size());
    for (NodeId id = 0; id < body.size(); ++id) renamed_[id] = copy_node(call, body[id]);
    auto output = body.outputs.begin();
    for (int tensor = 0; tensor < std::ssize(spec.tensors); ++tensor) {
      if (spec.tensors[tensor].written) store(call, tensor, {graph(), renamed_[*output++]});
    }
  }

  NodeId copy_node(const TracedCall& call, const Node& original) {
    if (original.op == Op::Parameter) return load(call, static_cast<int>(original.ints[0])).id();
    if (original.op == Op::View) {
      const Value operand(graph(), renamed_[original.operands[0]]);
      return view(operand, original.window(original.type.shape)).id();
    }
    Node node = original;
    for (NodeId& operand : node.operands) operand = renamed_[operand];
    if (node.op == Op::Scalar) node.ints[0] += call.first_scalar;
    node.origin = graph().current_origin;
    return graph().add(std::move(node));
  }

  // An argument that the host call allocates itself, rather than have the graph fill it with zeros.
  struct Destination {
    size_t operand;
    size_t result;
    int64_t bytes;
  };

  // Whether the call overwrites all of a blank storage, as a conversion's copy does.
  bool is_only_destination(const TracedCall& call, int tensor) const {
    const CallSpec& spec = *call.spec;
    const int32_t slot = trace_.refs[call.first_ref + tensor].slot;
    return spec.is_cheap && spec.tensors[tensor].written && !spec.tensors[tensor].read &&
           fills_storage(call, tensor) && !contents_[slot] && !trace_.slots[slot].buffer;
  }

  // Whether the tensor spans most of a storage that the call writes through it alone. The kernel
  // then gets all of that storage, and no part has to be written back.
  bool writes_most_of_storage(const TracedCall& call, int tensor) const {
    const Footprint& footprint = call.spec->tensors[tensor];
    const int32_t slot = trace_.refs[call.first_ref + tensor].slot;
    return footprint.written && !call.spec->loop_body &&
           2 * footprint.bytes > trace_.slots[slot].bytes &&
           !std::ranges::binary_search(moving_, call.first_ref + tensor) &&
           std::ranges::count(trace_.refs_of(call), slot, &TensorRef::slot) == 1;
  }

  // The kernel sees each tensor with its real strides, so it behaves exactly as in eager.
  void call_fallback(const TracedCall& call, Route route) {
    const CallSpec& spec = *call.spec;
    auto host = std::make_shared<HostCall>();
    host->name = spec.name;
    host->has_effects = true;  // it may raise
    host->runs_once = spec.runs_once;
    host->first_scalar = call.first_scalar;
    if (spec.loop_body && (route == Route::Lowered || route == Route::Fastest))
      host->loop_body = loop_body_of(spec);
    std::vector<Value> operands;
    std::vector<int> written;
    std::optional<Destination> destination;
    std::vector<std::pair<size_t, int64_t>> shifts;  // from some operands to their tensors
    for (int tensor = 0; tensor < std::ssize(spec.tensors); ++tensor) {
      const Footprint& footprint = spec.tensors[tensor];
      if (footprint.bytes == 0) continue;
      if (footprint.written) written.push_back(tensor);
      if (tensor >= spec.arguments) {
        host->results.push_back({array_around(footprint, footprint.bytes)});
        continue;
      }
      if (!destination && is_only_destination(call, tensor)) {
        destination = {operands.size(), host->results.size(), footprint.bytes};
        host->results.push_back({array_around(footprint, footprint.bytes)});
        continue;
      }
      const auto [contents, offset] = source(call, tensor);
      if (writes_most_of_storage(call, tensor)) {
        if (offset > 0) shifts.emplace_back(operands.size(), offset);
        operands.push_back(contents);
      } else {
        const std::optional<MovingWindow> span = moving_window(call, tensor, true);
        operands.push_back(span ? span->read(in_units_of(contents, footprint))
                                : byte_range(contents, offset, footprint.bytes));
      }
      if (footprint.written) {
        host->results.push_back({operands.back().type(), static_cast<int>(operands.size()) - 1});
      }
    }
    host->run = [spec = call.spec, first = call.first_scalar, position = graph().current_origin,
                 destination, shifts](auto given, auto scalars, auto results) {
      std::vector<HostMemory> all;
      if (destination || !shifts.empty()) all.assign(given.begin(), given.end());
      for (const auto& [operand, bytes] : shifts)
        all[operand] = HostMemory(given[operand], static_cast<char*>(given[operand].get()) + bytes);
      if (destination) {
        results[destination->result] = allocate(destination->bytes);
        all.insert(all.begin() + destination->operand, results[destination->result]);
      }
      try {
        spec->fallback(all.empty() ? given : all, scalars.subspan(first), results);
      } catch (const std::exception&) {
        throw CallFailed(position, std::current_exception());
      }
    };

    const std::vector<Value> results = quickmatch::call(graph(), std::move(host), operands);
    for (size_t index = 0; index < written.size(); ++index) {
      const int tensor = written[index];
      if (fills_storage(call, tensor) || writes_most_of_storage(call, tensor)) {
        contents_of(call, tensor) = results[index];
      } else {
        store(call, tensor, read(results[index], spec.tensors[tensor], 0));
      }
    }
  }

  const Trace& trace_;
  std::span<const Usage> usage_;
  std::span<const int32_t> moving_;
  TraceGraph result_;
  std::vector<Value> contents_;  // of each slot, in memory order
  std::vector<NodeId> renamed_;
};

}  // namespace

bool can_move(const Footprint& footprint, int64_t offset, const Slot& slot) {
  return footprint.bytes < slot.bytes && (offset | slot.bytes) % size_of(footprint.dtype) == 0;
}

std::vector<Usage> usage_of(const Trace& trace, Calls calls) {
  std::vector<Usage> all(trace.slots.size());
  for (const TracedCall& call : calls) {
    trace.for_each_tensor(call, [&](const Footprint& footprint, const TensorRef& ref) {
      Usage& usage = all[ref.slot];
      usage.begin = std::min(usage.begin, ref.offset);
      usage.end = std::max(usage.end, ref.offset + footprint.bytes);
      usage.written |= footprint.written;
    });
  }
  return all;
}

TraceGraph to_graph(const Trace& trace, Calls calls, std::span<const Usage> usage, Route route,
                    std::span<const int32_t> moving) {
  return Builder(trace, usage, moving).build(calls, route);
}

}  // namespace quickmatch::lazy
