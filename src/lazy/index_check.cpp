#include "lazy/index_check.h"

#include <algorithm>

#include "lazy/distributed/collective.h"
#include "lazy/scheduler.h"

namespace quickmatch::lazy {

Verdict check_indices(const CallSpec& spec, std::span<const Location> locations) {
  if (is_capturing()) return Verdict::Unknown;
  Verdict worst = Verdict::Good;
  for (const IndexRange& range : spec.index_ranges) {
    const auto [storage, offset] = locations[range.tensor];
    worst = std::max(worst, check_indices(recipe_of(*storage, affordable_bytes(spec)),
                                          spec.tensors[range.tensor], offset, range));
  }
  return worst == Verdict::Bad && expects_peers() ? Verdict::Unknown : worst;
}

SubtraceIndexCheck::SubtraceIndexCheck(std::shared_ptr<const CallSpec> spec)
    : spec_(std::move(spec)) {
  const Trace& trace = *spec_->subtrace;
  history_.extend(trace);
  Recipes recipes;
  const auto anything = [&](int32_t slot) { return recipe_for(nullptr, trace.slots[slot].bytes); };
  for (const TracedCall& call : trace.calls) {
    for (const IndexRange& range : call.spec->index_ranges) {
      const Site site{call.first_ref + range.tensor, call.spec.get(), range};
      if (recipe_at(site, recipes, anything)) sites_.push_back(site);
    }
  }
  if (sites_.empty()) history_ = {};
}

RecipeRef SubtraceIndexCheck::recipe_at(const Site& site, Recipes& recipes,
                                        Recipes::Initial initial) const {
  const Trace& trace = *spec_->subtrace;
  return recipes.find(trace, history_, trace.refs[site.ref].slot, history_.write_before(site.ref),
                      affordable_bytes(*site.spec), initial);
}

bool SubtraceIndexCheck::finds_bad_index(std::span<const Location> locations) const {
  if (is_capturing()) return false;
  const Trace& trace = *spec_->subtrace;
  Recipes recipes;
  return std::ranges::any_of(sites_, [&](const Site& site) {
    const auto initial = [&](int32_t slot) {
      const int64_t bytes = trace.slots[slot].bytes;
      if (slot >= spec_->arguments) return recipe_for(nullptr, bytes);
      const auto [storage, offset] = locations[slot];
      return part_of(recipe_of(*storage, affordable_bytes(*site.spec)), offset, bytes);
    };
    return check_indices(recipe_at(site, recipes, initial), site.spec->tensors[site.range.tensor],
                         trace.refs[site.ref].offset, site.range) == Verdict::Bad &&
           !expects_peers();
  });
}

}  // namespace quickmatch::lazy
