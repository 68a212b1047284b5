#include "lazy/deferred_product.h"

#include <algorithm>

#include "ir/builder.h"
#include "support/lru_cache.h"

namespace quickmatch::lazy {
namespace {

// A remainder keeps the product's operands alive, which takes extra memory once the weights are
// updated. A product is deferred only if its operands are at most this many times its own size.
constexpr int64_t kMaxOperandRatio = 8;

// The spec of a call that copies a part out of its storage, or back in. Needs the engine's mutex.
std::shared_ptr<const CallSpec> copy_spec(Footprint inside, bool writes_inside) {
  static auto* const cache =
      new LruCache<std::string, std::shared_ptr<const CallSpec>>({.entries = 256});
  std::vector<int64_t> key = {writes_inside, static_cast<int64_t>(inside.dtype)};
  for (const Dims* dims : {&inside.window.shape, &inside.window.strides}) {
    key.insert(key.end(), dims->begin(), dims->end());
  }
  if (const auto* const known = cache->find(bytes_of(key))) return *known;

  const Type type{inside.dtype, inside.window.shape};
  Footprint alone = Footprint::contiguous(type);
  inside.written = alone.read = writes_inside;
  inside.read = alone.written = !writes_inside;
  CallSpec spec{.id = new_spec_id(),
                .name = "aten::copy_",
                .tensors = {inside, alone},
                .arguments = 2,
                .is_only_lowered = true};
  Graph& body = spec.body.emplace();
  body.outputs = {parameter(body, writes_inside ? 1 : 0, type).id()};
  return cache->insert(bytes_of(key), std::make_shared<const CallSpec>(std::move(spec)));
}

// How many of a call's operations are matmuls, or nothing if it is not safe to run it later.
std::optional<int> count_products(const CallSpec& spec) {
  int count = 0;
  if (spec.subtrace) {
    for (const TracedCall& call : spec.subtrace->calls) {
      const std::optional<int> own = count_products(*call.spec);
      if (!own || count + *own > 1) return std::nullopt;
      count += *own;
    }
    return count;
  }
  if (!spec.body) return std::nullopt;
  for (NodeId id = 0; id < spec.body->size(); ++id) {
    if ((*spec.body)[id].op == Op::Check) return std::nullopt;
    count += (*spec.body)[id].op == Op::Dot ? 1 : 0;
  }
  return count;
}

// Finds the chain of calls that produces a slot: a matmul, and then calls that each finish the
// result of the one before. It walks backwards from the end of the trace.
class ProducerChain {
 public:
  ProducerChain(const Trace& trace, int32_t slot, const Part& part)
      : trace_(trace), slot_(slot), part_(part), is_overwritten_(trace.slots.size()) {}

  bool find() {
    constexpr size_t kMaxCalls = 8;
    int32_t wanted = slot_;
    for (size_t position = trace_.calls.size(); position-- > 0 && positions.size() < kMaxCalls;) {
      const TracedCall& call = trace_.calls[position];
      bool uses = false;
      bool fills = false;
      trace_.for_each_tensor(call, [&](const Footprint& each, const TensorRef& ref) {
        if (each.written) is_overwritten_[ref.slot] = true;
        if (ref.slot != wanted) return;
        uses |= wanted != slot_ || !positions.empty() || !part_.contains(each, ref.offset);
        fills |= each.written && each.dense && each.bytes == trace_.slots[wanted].bytes;
      });
      if (!uses) continue;
      const std::optional<int> products = count_products(*call.spec);
      if (!fills || !products ||
          std::ranges::count_if(call.spec->tensors, &Footprint::written) != 1)
        return false;
      positions.insert(positions.begin(), position);
      const bool is_product = *products > 0;
      const std::optional<int32_t> source = take_operands(call, wanted, is_product);
      if (!source || std::ranges::count(operands, *source) > 0) return false;
      if (is_product) return true;
      wanted = *source;
    }
    return false;
  }

  std::vector<size_t> positions;
  std::vector<int32_t> operands;  // the slots that the chain reads, other than its own results

 private:
  // Adds the arguments of `call` to `operands`, except the one that the chain continues through,
  // which it returns: the result itself, or a temporary at least half as large.
  std::optional<int32_t> take_operands(const TracedCall& call, int32_t result, bool is_product) {
    const CallSpec& spec = *call.spec;
    int32_t source = -1;
    for (int index = 0; index < spec.arguments; ++index) {
      const int32_t slot = trace_.refs[call.first_ref + index].slot;
      if (slot < 0 || trace_.slots[slot].borrowed) return std::nullopt;
      const Slot& own = trace_.slots[slot];
      const bool is_large =
          !own.needed && !own.buffer && 2 * own.bytes >= trace_.slots[result].bytes;
      if (!is_product && (source < 0 || source == slot) && (slot == result || is_large)) {
        source = slot;
      } else if (is_overwritten_[slot]) {
        return std::nullopt;
      } else {
        operands.push_back(slot);
      }
    }
    return is_product || source >= 0 ? std::optional(source) : std::nullopt;
  }

  const Trace& trace_;
  int32_t slot_;
  const Part& part_;
  std::vector<bool> is_overwritten_;  // by the calls visited so far
};

// If that is possible and worthwhile, makes `trace` compute only `part` of the slot, and keep the
// operands that the rest needs.
std::optional<DeferredProduct> defer_product(Trace& trace, int32_t slot, const Part& part) {
  if (trace.slots[slot].buffer || !part.footprint.window.is_injective()) return std::nullopt;
  ProducerChain chain(trace, slot, part);
  if (!chain.find()) return std::nullopt;
  int64_t held = 0;
  for (const int32_t operand : chain.operands) held += trace.slots[operand].bytes;
  if (held > kMaxOperandRatio * trace.slots[slot].bytes) return std::nullopt;

  for (const int32_t operand : chain.operands) trace.slots[operand].needed = true;
  trace.slots[slot].needed = false;
  const auto part_slot = static_cast<int32_t>(trace.slots.size());
  const std::shared_ptr<const CallSpec> extract = copy_spec(part.footprint, false);
  trace.slots.push_back({.bytes = extract->tensors[1].bytes, .needed = true});
  trace.append(extract, {{slot, part.offset}, {part_slot, 0}}, {},
               trace.calls[chain.positions.back()].site);
  return DeferredProduct{slot, part_slot, std::move(chain.positions), part};
}

}  // namespace

bool Part::contains(const Footprint& other, int64_t other_offset) const {
  if (other.written) return false;
  if (footprint.dense) {
    return offset <= other_offset && other_offset + other.bytes <= offset + footprint.bytes;
  }
  return other_offset == offset && other.dtype == footprint.dtype &&
         coalesced(other.window) == coalesced(footprint.window);
}

// A slot that is viewed in several places is computed whole.
void SmallViews::add(int32_t slot, const Part& part) {
  std::optional<Part>& first = parts_.try_emplace(slot, part).first->second;
  if (first && !first->contains(part.footprint, part.offset)) first.reset();
}

std::vector<DeferredProduct> SmallViews::defer_products(Trace& trace) const {
  std::vector<DeferredProduct> products;
  // Deferring one product marks its operands as needed, even those whose storages are gone.
  std::vector<std::pair<int32_t, const Part*>> live;
  for (const auto& [slot, part] : parts_) {
    if (part && trace.slots[slot].needed) live.emplace_back(slot, &*part);
  }
  for (const auto& [slot, part] : live) {
    if (auto product = defer_product(trace, slot, *part)) products.push_back(*std::move(product));
  }
  return products;
}

Trace remainder_of(const Trace& trace, const DeferredProduct& product) {
  Trace rest{.slots = {{.bytes = trace.slots[product.slot].bytes}, trace.slots[product.part_slot]}};
  std::map<int32_t, int32_t> renamed = {{product.slot, 0}};
  for (const size_t position : product.positions) {
    const TracedCall& call = trace.calls[position];
    std::vector<TensorRef> refs;
    trace.for_each_tensor(call, [&](const Footprint& /*footprint*/, const TensorRef& ref) {
      const auto [slot, is_new] = renamed.try_emplace(ref.slot, rest.slots.size());
      if (is_new) rest.slots.push_back(trace.slots[ref.slot]);
      refs.push_back({slot->second, ref.offset});
    });
    rest.append(call.spec, refs, trace.scalars_of(position), call.site);
  }
  add_patch(rest, 0, 1, product.part);
  return rest;
}

void add_patch(Trace& trace, int32_t slot, int32_t part_slot, const Part& part) {
  trace.append(copy_spec(part.footprint, true), {{slot, part.offset}, {part_slot, 0}});
}

}  // namespace quickmatch::lazy
