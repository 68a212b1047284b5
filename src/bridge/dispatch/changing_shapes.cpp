#include "bridge/dispatch/changing_shapes.h"

#include <bitset>

#include "bridge/device/backend_selection.h"
#include "lazy/flush_policy.h"
#include "lazy/mode.h"
#include "lazy/scheduler.h"

namespace quickmatch::bridge {
namespace {

// With more, compiled code can win back its planning.
constexpr int64_t kMaxBytes = int64_t{1} << 20;
constexpr int64_t kMaxFlushedBytes = 4 * kMaxBytes;

uint64_t mix(uint64_t hash, int64_t word) {
  return (hash ^ hash >> 29 ^ word) * 0x9e3779b97f4a7c15;
}

// The sizes that one operand of an operator has had, while the rest of its shape stayed the same,
// or the lengths that a list has had. The calls of a step see the same sizes, so they all reach the
// same verdict in the same step.
class SizeHistory {
 public:
  // Returns whether most sizes are new. Sizes that stay or come back are worth compiling for.
  bool keeps_changing_with(int64_t size) {
    if (std::exchange(last_, size) == size) {
      if (++repeats_ > kMaxRepeats) novelty_ = 0;
    } else {
      repeats_ = 0;
      novelty_ = std::clamp(novelty_ + (remember(size) ? 1 : -1), 0, 2 * kPatience);
    }
    return novelty_ > kPatience;
  }

 private:
  static constexpr int kPatience = 32;
  static constexpr int kMaxRepeats = 64;    // calls; more than a small step makes with one operator
  static constexpr size_t kMaxSizes = 256;  // the caches could not keep the graphs of many more
  static constexpr int kHashBits = 10;

  // Returns whether the size is new.
  bool remember(int64_t size) {
    const size_t bit = mix(0, size) >> (64 - kHashBits);
    if (seen_[bit]) return false;
    if (seen_.count() == kMaxSizes) seen_.reset();
    seen_.set(bit);
    return true;
  }

  std::bitset<size_t{1} << kHashBits> seen_;
  int64_t last_ = 0;
  int repeats_ = 0;
  int novelty_ = 0;
};

bool keeps_changing(uint64_t key, int64_t size) {
  thread_local LruCache<uint64_t, SizeHistory> histories({.entries = 1024});
  SizeHistory* const known = histories.find(key);
  return (known != nullptr ? *known : histories.insert(key, {})).keeps_changing_with(size);
}

// Dimensions of equal size vary together, as those of attention's scores do.
uint64_t key_without(uint64_t operand, const at::Tensor& tensor, int64_t varied) {
  uint64_t key = mix(operand, static_cast<int64_t>(tensor.scalar_type()));
  for (const int64_t size : tensor.sizes()) key = mix(key, size == varied ? -1 : size);
  return key;
}

uint64_t key_of(const Arguments& arguments, Place place) {
  return mix(mix(0, arguments.op.id), place.argument);
}

// Of a list, only the first tensor is looked at.
bool has_changing_size(const Arguments& arguments) {
  for (const auto& [tensor, place] : arguments.tensors) {
    if (place.element > 0) continue;
    const at::IntArrayRef sizes = tensor->sizes();
    for (const int64_t& varied : sizes) {
      if (std::ranges::find(sizes, varied) == &varied &&
          keeps_changing(key_without(key_of(arguments, place), *tensor, varied), varied)) {
        return true;
      }
    }
  }
  return false;
}

bool has_list_of_changing_length(const Arguments& arguments) {
  return std::ranges::any_of(arguments.tensors, [&](const Arguments::DeviceTensor& each) {
    return each.place.element == 0 &&
           keeps_changing(key_without(key_of(arguments, each.place), *each.tensor, -1),
                          std::ssize(arguments.values[each.place.argument].toListRef()));
  });
}

// A kernel that runs at once writes to a copy of the whole storage.
bool is_small(const Arguments& arguments) {
  int64_t bytes = 0;
  for (const auto& [tensor, place] : arguments.tensors) {
    const bool is_written = arguments.op.parameters[place.argument].is_written;
    bytes += static_cast<int64_t>(is_written ? tensor->storage().nbytes() : tensor->nbytes());
  }
  return bytes <= kMaxBytes;
}

bool is_pending(const Arguments::DeviceTensor& each) {
  return each.tensor->numel() > 0 && lazy::is_pending(*locate(*each.tensor, 1).storage);
}

}  // namespace

bool prepare_to_run_at_once(const Arguments& arguments) {
  const Operator& op = arguments.op;
  if (!op.is_aten || op.is_random || op.returns_views || arguments.state.is_deterministic ||
      lazy::mode() != Mode::Compile || runs_on_plugin() || !is_small(arguments) ||
      !op.handle().hasComputedKernelForDispatchKey(c10::DispatchKey::CPU)) {
    return false;
  }
  const bool is_list = has_list_of_changing_length(arguments);
  if (!is_list && !has_changing_size(arguments)) return false;
  const lazy::FlushScope flush_scope({"is small, and its shapes keep changing", op.name});
  // A cache of keys grows in every layer, and one compiled segment serves them all.
  return lazy::flush_if_quick(op.grows_in_place && !is_list ? 0 : kMaxFlushedBytes) &&
         std::ranges::none_of(arguments.tensors, is_pending);
}

}  // namespace quickmatch::bridge
