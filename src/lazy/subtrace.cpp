#include "lazy/subtrace.h"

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
    trace.calls.push_back({call.spec, first_ref + call.first_ref,
                           outer.first_scalar + call.first_scalar,
                           call.site >= 0 ? call.site : outer.site});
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

ExpandedTrace::ExpandedTrace(const Trace& source, Calls calls, std::span<const Usage> source_usage)
    : trace{source.slots, {calls.begin(), calls.end()}, source.refs, source.scalars},
      parents(expand_subtraces(trace)),
      usage(usage_of(trace, trace.calls)) {
  std::ranges::copy(source_usage, usage.begin());
}

}  // namespace quickmatch::lazy
