#include "bridge/dispatch/signature.h"

#include <deque>
#include <map>

#include "lazy/engine_lock.h"
#include "support/hash.h"
#include "support/lru_cache.h"

namespace quickmatch::bridge {
namespace {

// A scalar that has taken more values than this is no longer compiled in as a constant.
constexpr size_t kSteadyValues = 4;
// Weights are in IR nodes of about 200 bytes.
constexpr int64_t kMaxWeight = 200'000;
// A guard on a value that keeps changing would grow one tree without limit.
constexpr int64_t kMaxTreeWeight = kMaxWeight / 2;

// A node of the decision tree over the scalars of the calls that share a key.
struct Decision {
  std::shared_ptr<const Signature> signature;  // in a leaf
  lowering::Question question;
  std::map<std::optional<int64_t>, Decision> branches;
};

struct Tree {
  Decision root;
  int64_t weight = 0;
};

LruCache<std::string, Tree>& memo() {
  static auto* const instance = new LruCache<std::string, Tree>({.weight = kMaxWeight});
  return *instance;
}

// Forgets a transient signature once this many newer ones have come.
void retire_oldest(std::string_view key, const std::shared_ptr<Signature>& newest) {
  constexpr size_t kRecent = 256;
  static auto* const recent =
      new std::deque<std::pair<std::string, std::weak_ptr<const Signature>>>;
  recent->emplace_back(key, newest);
  if (recent->size() <= kRecent) return;
  const std::shared_ptr<const Signature> oldest = recent->front().second.lock();
  if (oldest && oldest->is_transient() && recent->front().first != key)
    memo().erase(recent->front().first);
  recent->pop_front();
}

int64_t weight_of(const Signature& signature) {
  return 8 + 2 * std::ssize(signature.tensors) + (signature.body ? signature.body->size() : 0);
}

}  // namespace

std::shared_ptr<const Signature> find_signature(const Arguments& arguments,
                                                std::vector<Guard>& guards) {
  if (!arguments.has_key) return nullptr;
  const std::scoped_lock lock(lazy::engine_mutex());
  Tree* const tree = memo().find(arguments.key());
  if (tree == nullptr) return nullptr;
  c10::SmallVector<Guard, 8> passed;
  Decision* decision = &tree->root;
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
  return decision->signature;
}

std::shared_ptr<const Signature> memoize(const Arguments& arguments,
                                         const std::vector<Guard>& guards,
                                         std::shared_ptr<Signature> signature) {
  signature->hash = hash_bytes(arguments.key());
  const std::scoped_lock lock(lazy::engine_mutex());
  signature->id = lazy::new_spec_id();
  if (!arguments.has_key) return signature;
  Tree* tree = memo().find(arguments.key());
  if (tree == nullptr || tree->weight > kMaxTreeWeight) tree = &memo().insert(arguments.key(), {});
  Decision* decision = &tree->root;
  for (const auto& [question, answer] : guards) {
    const bool is_new = !decision->signature && decision->branches.empty();
    if (is_new) decision->question = question;
    // An analysis that ends early for some values, as with an error, may take another path.
    if (decision->signature || !(decision->question == question)) return signature;
    decision = &decision->branches[answer];
  }
  if (!decision->branches.empty()) return signature;
  if (!decision->signature) {
    tree->weight += weight_of(*signature);
    memo().add_weight(arguments.key(), weight_of(*signature));
    retire_oldest(arguments.key(), signature);
    decision->signature = std::move(signature);
  }
  return decision->signature;
}

}  // namespace quickmatch::bridge
