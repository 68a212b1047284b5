#include "lazy/symbolic_values.h"

#include <llvm/ADT/DenseMap.h>
#include <llvm/ADT/DenseSet.h>

#include <algorithm>

namespace quickmatch::bridge {

struct SymbolicCall {
  struct Operand {
    Version before;
    int64_t offset = 0;
  };

  SymbolicCall() = default;
  SymbolicCall(const SymbolicCall&) = delete;
  SymbolicCall& operator=(const SymbolicCall&) = delete;

  // A chain of calls may be far longer than the stack is deep, so only the outermost destructor
  // lets go of any.
  ~SymbolicCall() {
    thread_local std::vector<CallRef>* orphans = nullptr;
    std::vector<CallRef> own;
    const bool is_outermost = orphans == nullptr;
    if (is_outermost) orphans = &own;
    for (Operand& operand : operands) orphans->push_back(std::move(operand.before.writer));
    if (!is_outermost) return;
    while (!own.empty()) {
      const CallRef last = std::move(own.back());
      own.pop_back();
    }
    orphans = nullptr;
  }

  std::shared_ptr<const Recipe> recipe;
  std::vector<Operand> operands;
  std::vector<int64_t> scalars;
  int64_t order = 0;
  int32_t site = -1;
};

namespace {

// A storage gets a new seed each time that it is read while it has real contents.
const void* identity(const Slot& seed) {
  return seed.buffer ? static_cast<const void*>(seed.buffer.get()) : &seed;
}

std::vector<const SymbolicCall*> ancestry(std::span<const CallRef> calls) {
  std::vector<const SymbolicCall*> found;
  llvm::DenseSet<const SymbolicCall*> seen;
  const auto visit = [&](const CallRef& call) {
    if (call && seen.insert(call.get()).second) found.push_back(call.get());
  };
  std::ranges::for_each(calls, visit);
  for (size_t next = 0; next < found.size(); ++next) {  // NOLINT(modernize-loop-convert): it grows
    for (const auto& operand : found[next]->operands) visit(operand.before.writer);
  }
  std::ranges::sort(found, {}, &SymbolicCall::order);
  return found;
}

}  // namespace

void Placeholder::download(int64_t /*offset*/, int64_t /*bytes*/, void* /*destination*/) const {
  refuse_to_read_placeholder();
}

void refuse_to_read_placeholder() {
  throw Error("this tensor has no value: it is a placeholder, or is computed from one");
}

Version first_version(BufferRef buffer, int64_t bytes) {
  return {std::make_shared<const Slot>(Slot{std::move(buffer), bytes}), nullptr};
}

bool same_seed(const Version& a, const Version& b) {
  return identity(*a.seed) == identity(*b.seed);
}

CallRef derive(std::shared_ptr<const Recipe> recipe, std::span<const SymbolicAccess> accesses,
               std::span<const int64_t> scalars, int32_t site) {
  static std::atomic<int64_t> count = 0;
  const auto call = std::make_shared<SymbolicCall>();
  call->scalars.assign(scalars.begin(), scalars.end());
  call->order = ++count;
  call->site = site;
  for (size_t index = 0; index < accesses.size(); ++index) {
    const auto [version, offset] = accesses[index];
    SymbolicCall::Operand& operand = call->operands.emplace_back();
    if (version == nullptr) continue;
    operand = {*version, offset};
    if (!uses_contents(recipe->tensors[index], version->seed->bytes)) operand.before.writer.reset();
  }
  for (size_t index = 0; index < accesses.size(); ++index) {
    Version* const version = accesses[index].version;
    if (version != nullptr && recipe->tensors[index].written) version->writer = call;
  }
  call->recipe = std::move(recipe);
  return call;
}

Trace gather(std::span<const CallRef> calls, std::span<const Version> first) {
  Trace trace;
  llvm::DenseMap<const void*, int32_t> slots;
  const auto slot_for = [&](const Version& version) {
    if (!version) return -1;
    const auto [entry, is_new] = slots.try_emplace(identity(*version.seed), trace.slots.size());
    if (is_new) trace.slots.push_back(*version.seed);
    return entry->second;
  };
  std::ranges::for_each(first, slot_for);
  invariant(trace.slots.size() == first.size(), "a storage was listed twice");
  for (const SymbolicCall* call : ancestry(calls)) {
    llvm::SmallVector<Access, 8> accesses;
    for (const auto& [before, offset] : call->operands)
      accesses.push_back({slot_for(before), offset});
    trace.append(call->recipe, accesses, call->scalars, call->site);
  }
  return trace;
}

bool uses_contents(const Footprint& footprint, int64_t storage_bytes) {
  const bool replaces = footprint.dense && footprint.bytes == storage_bytes;
  return footprint.read || (footprint.written && !replaces);
}

}  // namespace quickmatch::bridge
