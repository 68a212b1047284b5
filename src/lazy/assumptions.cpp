#include "lazy/assumptions.h"

#include "lazy/embedder.h"

namespace quickmatch::lazy {

Assumptions assumptions_of(const Trace& trace, Calls calls, Route route) {
  Assumptions result{usage_of(trace, calls), {}};
  std::vector<int64_t>& key = result.key;
  key.reserve(2 * (2 + calls.size() + trace.refs.size() + trace.slots.size()));
  key.push_back(static_cast<int64_t>(route));
  key.push_back(embedder().backend().host_threads());  // a plan is fitted to their number
  key.push_back(std::ssize(calls));
  for (const TracedCall& call : calls) {
    key.push_back(call.spec->id);
    key.push_back(int64_t{call.first_ref} << 32 | call.first_scalar);
    trace.for_each_tensor(call, [&](const Footprint& footprint, const TensorRef& ref) {
      const Usage& usage = result.usage[ref.slot];
      const Slot& slot = trace.slots[ref.slot];
      key.push_back(2 * int64_t{ref.slot} + (usage.written ? 1 : 0));
      if (usage.written) {
        const bool is_loose = !call.spec->subtrace && can_move(footprint, ref.offset, slot);
        key.push_back(is_loose ? -1 : ref.offset);
        if (is_loose) result.write_offsets.push_back({&ref - trace.refs.data(), ref.offset});
      } else if (slot.buffer) {
        result.read_offsets.push_back({ref.slot, ref.offset - usage.begin});
      }
    });
  }
  for (size_t index = 0; index < trace.slots.size(); ++index) {
    const Slot& slot = trace.slots[index];
    Usage& usage = result.usage[index];
    const bool is_dead = usage.written || (!slot.needed && usage.end - usage.begin == slot.bytes);
    usage.donated = usage.touched() && is_dead && !slot.borrowed && slot.buffer.use_count() == 1;
    key.push_back((slot.buffer ? 1 : 0) | (usage.donated ? 2 : 0) |
                  (usage.written && slot.needed ? 4 : 0));
    key.push_back(usage.written || usage.donated ? slot.bytes : 0);
  }
  return result;
}

CompiledOffsets::CompiledOffsets(const Assumptions& then, Dims multiples)
    : reads_(then.read_offsets),
      writes_(then.write_offsets),
      moving_(then.moving),
      multiples_(std::move(multiples)) {
  for (const Usage& usage : then.usage) has_dynamic_offsets_.push_back(usage.has_dynamic_offsets);
}

bool CompiledOffsets::fit(Assumptions& now) const {
  if (reads_ == now.read_offsets && writes_ == now.write_offsets) return true;
  const bool reads = reads_fit(now);
  return writes_fit(now) && reads;
}

bool CompiledOffsets::reads_fit(Assumptions& now) const {
  bool fits = true;
  for (size_t index = 0; index < reads_.size(); ++index) {
    const int64_t slot = reads_[index].of;
    const bool moved = now.read_offsets[index] != reads_[index];
    if (moved && !has_dynamic_offsets_[slot]) fits = false;
    if (moved || has_dynamic_offsets_[slot]) now.usage[slot].has_dynamic_offsets = true;
  }
  return fits;
}

bool CompiledOffsets::writes_fit(Assumptions& now) const {
  bool fits = true;
  size_t next = 0;  // in moving_
  for (size_t index = 0; index < writes_.size(); ++index) {
    const auto [ref, bytes] = now.write_offsets[index];
    if (next < moving_.size() && moving_[next] == ref) {
      fits &= bytes % multiples_[next++] == 0;
    } else if (bytes == writes_[index].bytes) {
      continue;
    } else {
      fits = false;
    }
    now.moving.push_back(static_cast<int32_t>(ref));
  }
  return fits;
}

}  // namespace quickmatch::lazy
