#include "lazy/deferred_product.h"

#include <llvm/ADT/STLExtras.h>
#include <map>

#include "ir/builder.h"

namespace quickmatch::bridge {
namespace {

// A remainder keeps the product's operands alive, which after an update of the weights costs this
// many times the product's own size at most.
constexpr int64_t kMostOperandBytes = 8;

// Copies a part out of its storage, or back into it. Call with the device's mutex held.
std::shared_ptr<const Recipe> copy_recipe(Footprint inside, bool writes_inside) {
  constexpr size_t kMostKept = 256;
  static auto* const kept = new std::map<std::vector<int64_t>, std::shared_ptr<const Recipe>>;
  std::vector<int64_t> key = {writes_inside, static_cast<int64_t>(inside.dtype)};
  for (const Dims* dims : {&inside.window.shape, &inside.window.strides}) {
    key.insert(key.end(), dims->begin(), dims->end());
  }
  if (kept->size() >= kMostKept) kept->clear();
  std::shared_ptr<const Recipe>& known = (*kept)[key];
  if (known) return known;

  const Type type{inside.dtype, inside.window.shape};
  Footprint alone{type.dtype, Window::identity(type.shape), type.bytes(), true};
  inside.written = alone.read = writes_inside;
  inside.read = alone.written = !writes_inside;
  Recipe recipe{.id = new_recipe_id(),
                .name = "aten::copy_",
                .tensors = {inside, alone},
                .arguments = 2,
                .is_only_lowered = true};
  Graph& body = recipe.body.emplace();
  body.outputs = {parameter(body, writes_inside ? 1 : 0, type).id()};
  return known = std::make_shared<const Recipe>(std::move(recipe));
}

bool has(const Graph& body, Op op) {
  for (NodeId id = 0; id < body.size(); ++id) {
    if (body[id].op == op) return true;
  }
  return false;
}

// Walks back from the end of a trace, through the steps that a slot is made by, to a product.
class Making {
 public:
  Making(const Trace& trace, int32_t slot, const Part& part)
      : trace_(trace), slot_(slot), part_(part), is_overwritten_(trace.slots.size()) {}

  bool find() {
    constexpr size_t kMostSteps = 8;
    int32_t wanted = slot_;
    for (size_t position = trace_.steps.size(); position-- > 0 && positions.size() < kMostSteps;) {
      const Step& step = trace_.steps[position];
      bool uses = false;
      bool fills = false;
      trace_.for_each_access(step, [&](const Footprint& each, const Access& access) {
        if (each.written) is_overwritten_[access.slot] = true;
        if (access.slot != wanted) return;
        uses |= wanted != slot_ || !positions.empty() || !part_.contains(each, access.offset);
        fills |= each.written && each.dense && each.bytes == trace_.slots[wanted].bytes;
      });
      if (!uses) continue;
      const std::optional<Graph>& body = step.recipe->body;
      if (!fills || !body || body->outputs.size() != 1 || has(*body, Op::Check)) return false;
      positions.insert(positions.begin(), position);
      const bool is_product = has(*body, Op::Dot);
      const std::optional<int32_t> source = take_operands(step, wanted, is_product);
      if (!source || llvm::is_contained(operands, *source)) return false;
      if (is_product) return true;
      wanted = *source;
    }
    return false;
  }

  std::vector<size_t> positions;
  std::vector<int32_t> operands;  // the slots that those steps need besides each other's results

 private:
  // Returns the operand that is made in turn, which is a dead one of the result's own size.
  std::optional<int32_t> take_operands(const Step& step, int32_t result, bool is_product) {
    const Recipe& recipe = *step.recipe;
    int32_t source = -1;
    for (int index = 0; index < recipe.arguments; ++index) {
      const int32_t slot = trace_.accesses[step.first_access + index].slot;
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
  std::vector<bool> is_overwritten_;  // by the steps passed so far
};

}  // namespace

bool Part::contains(const Footprint& other, int64_t other_offset) const {
  if (other.written) return false;
  if (footprint.dense) {
    return offset <= other_offset && other_offset + other.bytes <= offset + footprint.bytes;
  }
  return other_offset == offset && other.dtype == footprint.dtype &&
         coalesced(other.window) == coalesced(footprint.window);
}

std::optional<PutOff> put_off(Trace& trace, int32_t slot, const Part& part) {
  if (trace.slots[slot].buffer || !part.footprint.window.is_injective()) return std::nullopt;
  Making making(trace, slot, part);
  if (!making.find()) return std::nullopt;
  int64_t held = 0;
  for (const int32_t operand : making.operands) held += trace.slots[operand].bytes;
  if (held > kMostOperandBytes * trace.slots[slot].bytes) return std::nullopt;

  for (const int32_t operand : making.operands) trace.slots[operand].needed = true;
  trace.slots[slot].needed = false;
  const auto part_slot = static_cast<int32_t>(trace.slots.size());
  const std::shared_ptr<const Recipe> extract = copy_recipe(part.footprint, false);
  trace.slots.push_back({.bytes = extract->tensors[1].bytes, .needed = true});
  trace.append(extract, {{slot, part.offset}, {part_slot, 0}}, {},
               trace.steps[making.positions.back()].site);
  return PutOff{slot, part_slot, std::move(making.positions), part};
}

Trace remainder_of(const Trace& trace, const PutOff& put_off) {
  Trace rest{.slots = {{.bytes = trace.slots[put_off.slot].bytes}, trace.slots[put_off.part_slot]}};
  std::map<int32_t, int32_t> renamed = {{put_off.slot, 0}};
  for (const size_t position : put_off.positions) {
    const Step& step = trace.steps[position];
    std::vector<Access> accesses;
    trace.for_each_access(step, [&](const Footprint& /*footprint*/, const Access& access) {
      const auto [slot, is_new] = renamed.try_emplace(access.slot, rest.slots.size());
      if (is_new) rest.slots.push_back(trace.slots[access.slot]);
      accesses.push_back({slot->second, access.offset});
    });
    rest.append(step.recipe, accesses, trace.scalars_of(position), step.site);
  }
  add_patch(rest, 0, 1, put_off.part);
  return rest;
}

void add_patch(Trace& trace, int32_t slot, int32_t part_slot, const Part& part) {
  trace.append(copy_recipe(part.footprint, true), {{slot, part.offset}, {part_slot, 0}});
}

}  // namespace quickmatch::bridge
