#include "lazy/distributed/overlap.h"

#include <algorithm>

namespace quickmatch::lazy {
namespace {

// More would hold more gathered weights at once, and one link carries them all.
constexpr int kMaxInFlight = 2;

// Calls are put into groups, each of which begins with a wait. The groups run in order, as late as
// they can, and a call that is in none runs before all those that are still open.
class Sinker {
 public:
  explicit Sinker(const Trace& trace) : trace_(trace), slots_(trace.slots.size()) {}

  std::vector<size_t> run() && {
    for (size_t position = 0; position < trace_.calls.size(); ++position) place(position);
    close_through(last_group());
    return std::move(order_);
  }

 private:
  struct Uses {
    int written = -1;  // the last group that does so
    int touched = -1;
  };

  int last_group() const { return static_cast<int>(groups_.size()) - 1; }

  void close_through(int group) {
    for (; first_open_ <= group; ++first_open_)
      order_.insert(order_.end(), groups_[first_open_].begin(), groups_[first_open_].end());
  }

  void place(size_t position) {
    const TracedCall& call = trace_.calls[position];
    const CallSpec& spec = *call.spec;
    int group = -1;
    bool has_effects = spec.runs_once || spec.has_barrier || call.follows_barrier;
    trace_.for_each_tensor(call, [&](const Footprint& footprint, const TensorRef& ref) {
      const Uses& uses = slots_[ref.slot];
      const Slot& slot = trace_.slots[ref.slot];
      group = std::max(group, footprint.written ? uses.touched : uses.written);
      has_effects |= footprint.written && slot.needed && slot.buffer;
    });
    if (spec.is_wait) {
      groups_.emplace_back();
      group = last_group();
    } else if (spec.collective) {
      // A failure skips the writes after it, and all ranks must agree on which those are.
      close_through(std::max({group, last_with_effects_, last_group() + 1 - kMaxInFlight}));
      group = -1;
    } else if (has_effects) {
      group = last_with_effects_ = last_group();
    } else {
      group = std::max(group, last_with_effects_);
    }
    if (group < first_open_) return order_.push_back(position);
    groups_[group].push_back(position);
    trace_.for_each_tensor(call, [&](const Footprint& footprint, const TensorRef& ref) {
      Uses& uses = slots_[ref.slot];
      uses.touched = std::max(uses.touched, group);
      if (footprint.written) uses.written = group;
    });
  }

  const Trace& trace_;
  std::vector<Uses> slots_;
  std::vector<std::vector<size_t>> groups_;
  std::vector<size_t> order_;
  int first_open_ = 0;
  int last_with_effects_ = -1;
};

}  // namespace

void overlap_collectives(Trace& trace) {
  if (std::ranges::none_of(trace.calls, [](const TracedCall& call) { return call.spec->is_wait; }))
    return;
  Trace sunk;
  for (const size_t position : Sinker(trace).run()) {
    sunk.append_copy(trace, position, trace.refs_of(trace.calls[position]));
    sunk.calls.back().follows_barrier |= sunk.calls.back().spec->is_wait;
  }
  sunk.slots = std::move(trace.slots);
  trace = std::move(sunk);
}

}  // namespace quickmatch::lazy
