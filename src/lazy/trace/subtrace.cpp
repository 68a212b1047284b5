#include "lazy/trace/subtrace.h"

#include <llvm/ADT/DenseMap.h>

#include <algorithm>
#include <numeric>

namespace quickmatch::lazy {
namespace {

void expand(const TracedCall& outer, Trace& trace, std::vector<int32_t>& parents) {
  const Trace& inner = *outer.spec->subtrace;
  const auto tensors = static_cast<int32_t>(outer.spec->tensors.size());
  const auto first_ref = static_cast<int32_t>(trace.refs.size());
  const auto slot_shift = static_cast<int32_t>(trace.slots.size()) - tensors;
  trace.slots.insert(trace.slots.end(), inner.slots.begin() + tensors, inner.slots.end());
  for (const auto [slot, offset] : inner.refs) {
    if (slot < 0 || slot >= tensors) {
      parents.push_back(static_cast<int32_t>(trace.refs.size()));
      trace.refs.push_back({slot < 0 ? slot : slot + slot_shift, offset});
      continue;
    }
    const TensorRef parent = trace.refs[parents.emplace_back(outer.first_ref + slot)];
    trace.refs.push_back({parent.slot, parent.offset + offset});
  }
  for (const TracedCall& call : inner.calls) {
    const bool follows_outer_barrier = outer.follows_barrier && &call == inner.calls.data();
    trace.calls.push_back({call.spec, first_ref + call.first_ref,
                           outer.first_scalar + call.first_scalar,
                           call.site >= 0 ? call.site : outer.site,
                           call.follows_barrier || follows_outer_barrier, outer.range});
  }
}

}  // namespace

bool has_subtraces(Calls calls) {
  return std::ranges::any_of(calls,
                             [](const TracedCall& call) { return call.spec->subtrace != nullptr; });
}

std::vector<int32_t> expand_subtraces(Trace& trace) {
  std::vector<int32_t> parents(trace.refs.size());
  std::iota(parents.begin(), parents.end(), 0);
  for (TracedCall& call : std::exchange(trace.calls, {})) {
    if (call.spec->subtrace) {
      expand(call, trace, parents);
    } else {
      trace.calls.push_back(std::move(call));
    }
  }
  return parents;
}

void fix_subtrace_scalars(Graph& graph, Calls calls) {
  llvm::DenseMap<int64_t, int64_t> fixed;
  for (const TracedCall& outer : calls) {
    const Trace* inner = outer.spec->subtrace.get();
    for (size_t position = 0; inner != nullptr && position < inner->calls.size(); ++position) {
      const TracedCall& call = inner->calls[position];
      const std::span<const int64_t> own = inner->scalars_of(position);
      for (int index = 0; index < std::ssize(own) - (call.spec->takes_key ? 1 : 0); ++index) {
        fixed[outer.first_scalar + call.first_scalar + index] = own[index];
      }
    }
  }
  for (NodeId id = 0; id < graph.size(); ++id) {
    Node& node = graph[id];
    const auto found = node.op == Op::Scalar ? fixed.find(node.ints[0]) : fixed.end();
    if (found == fixed.end()) continue;
    node.op = Op::Constant;
    node.ints[0] = found->second;
  }
}

ExpandedTrace::ExpandedTrace(const Trace& source, Calls calls, std::span<const Usage> source_usage)
    : trace{source.slots, {calls.begin(), calls.end()}, source.refs, source.scalars},
      parents(expand_subtraces(trace)),
      usage(usage_of(trace, trace.calls)) {
  std::ranges::copy(source_usage, usage.begin());
}

}  // namespace quickmatch::lazy
