#include "lazy/subtrace.h"

#include <algorithm>
#include <numeric>

namespace quickmatch::bridge {
namespace {

void expand(const Step& replay, Trace& trace, std::vector<int32_t>& wholes) {
  const Trace& inner = *replay.recipe->inner;
  const auto tensors = static_cast<int32_t>(replay.recipe->tensors.size());
  const auto first_access = static_cast<int32_t>(trace.accesses.size());
  const auto slot_shift = static_cast<int32_t>(trace.slots.size()) - tensors;
  trace.slots.insert(trace.slots.end(), inner.slots.begin() + tensors, inner.slots.end());
  for (const auto [slot, offset] : inner.accesses) {
    if (slot < 0 || slot >= tensors) {
      wholes.push_back(static_cast<int32_t>(trace.accesses.size()));
      trace.accesses.push_back({slot < 0 ? slot : slot + slot_shift, offset});
      continue;
    }
    const Access whole = trace.accesses[wholes.emplace_back(replay.first_access + slot)];
    trace.accesses.push_back({whole.slot, whole.offset + offset});
  }
  for (const Step& step : inner.steps) {
    trace.steps.push_back({step.recipe, first_access + step.first_access,
                           replay.first_scalar + step.first_scalar,
                           step.site >= 0 ? step.site : replay.site});
  }
}

}  // namespace

bool has_replays(Steps steps) {
  return std::ranges::any_of(steps, [](const Step& step) { return step.recipe->inner != nullptr; });
}

std::vector<int32_t> expand_replays(Trace& trace) {
  std::vector<int32_t> wholes(trace.accesses.size());
  std::iota(wholes.begin(), wholes.end(), 0);
  for (Step& step : std::exchange(trace.steps, {})) {
    if (step.recipe->inner) {
      expand(step, trace, wholes);
    } else {
      trace.steps.push_back(std::move(step));
    }
  }
  return wholes;
}

Expanded::Expanded(const Trace& source, Steps steps, std::span<const Usage> source_usage)
    : trace{source.slots, {steps.begin(), steps.end()}, source.accesses, source.scalars},
      wholes(expand_replays(trace)),
      usage(usage_of(trace, trace.steps)) {
  std::ranges::copy(source_usage, usage.begin());
}

}  // namespace quickmatch::bridge
