#include "bridge/dispatch/signature.h"

#include <llvm/ADT/StringMap.h>
#include <llvm/Support/xxhash.h>

#include <map>

#include "bridge/device/process.h"

namespace quickmatch::bridge {
namespace {

constexpr size_t kSteadyValues = 4;
// In IR nodes of about 200 bytes, or their like.
constexpr int64_t kMostWeight = 200'000;

// A decision tree over the scalars of the calls that share a key.
struct Decision {
  std::shared_ptr<const Signature> signature;  // in a leaf
  bool was_used = true;                        // since the last sweep
  lowering::Question question;
  std::map<std::optional<int64_t>, Decision> branches;
};

struct Memo {
  llvm::StringMap<Decision> roots;
  int64_t weight = 0;
  int64_t new_weight = 0;  // since the last sweep
};

Memo& memo() {
  static auto* const instance = new Memo;
  return *instance;
}

int64_t weight_of(const Signature& signature) {
  return 8 + 2 * std::ssize(signature.tensors) + (signature.body ? signature.body->size() : 0);
}

// Forgets the leaves that were not used since the last sweep. Returns whether nothing is left.
bool sweep(Decision& decision) {
  if (decision.signature && !std::exchange(decision.was_used, false)) {
    memo().weight -= weight_of(*decision.signature);
    decision.signature.reset();
  }
  for (auto branch = decision.branches.begin(); branch != decision.branches.end();) {
    branch = sweep(branch->second) ? decision.branches.erase(branch) : std::next(branch);
  }
  return !decision.signature && decision.branches.empty();
}

void sweep_all() {
  memo().new_weight = 0;
  for (auto root = memo().roots.begin(); root != memo().roots.end();) {
    const auto current = root++;
    if (sweep(current->second)) memo().roots.erase(current);
  }
}

}  // namespace

std::shared_ptr<const Signature> find_signature(const Arguments& arguments,
                                                std::vector<Guard>& guards) {
  if (!arguments.has_key) return nullptr;
  const std::scoped_lock lock(device_mutex());
  const auto root = memo().roots.find(arguments.key());
  if (root == memo().roots.end()) return nullptr;
  llvm::SmallVector<Guard, 8> passed;
  Decision* decision = &root->second;
  while (!decision->signature) {
    auto& branches = decision->branches;
    std::optional<int64_t> answer = arguments.answer(decision->question);
    auto branch = branches.find(answer);
    if (branch == branches.end() && branches.size() >= kSteadyValues &&
        decision->question.kind == lowering::Question::Kind::ValueIfSteady) {
      answer.reset();
      branch = branches.find(answer);
    }
    passed.emplace_back(decision->question, answer);
    if (branch == branches.end()) {
      guards.assign(passed.begin(), passed.end());
      return nullptr;
    }
    decision = &branch->second;
  }
  decision->was_used = true;
  return decision->signature;
}

std::shared_ptr<const Signature> remember(const Arguments& arguments,
                                          const std::vector<Guard>& guards,
                                          std::shared_ptr<Signature> signature) {
  signature->hash = llvm::xxh3_64bits(arguments.key());
  const std::scoped_lock lock(device_mutex());
  signature->id = new_recipe_id();
  if (!arguments.has_key) return signature;
  while (memo().new_weight > kMostWeight / 4 || memo().weight > kMostWeight) sweep_all();
  Decision* decision = &memo().roots[arguments.key()];
  for (const auto& [question, answer] : guards) {
    const bool is_new = !decision->signature && decision->branches.empty();
    if (is_new) decision->question = question;
    // An analysis that ends early for some values, as with an error, may take another path.
    if (decision->signature || !(decision->question == question)) return signature;
    decision = &decision->branches[answer];
  }
  if (!decision->branches.empty()) return signature;
  if (!decision->signature) {
    memo().weight += weight_of(*signature);
    memo().new_weight += weight_of(*signature);
    decision->signature = std::move(signature);
  }
  return decision->signature;
}

}  // namespace quickmatch::bridge
