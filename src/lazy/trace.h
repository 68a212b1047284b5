// A recording: ATen calls on numbered storages. Nothing here needs PyTorch's headers.
#pragma once

#include <atomic>
#include <exception>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "backend/backend.h"
#include "ir/graph.h"

namespace quickmatch::bridge {

// How a call touches one tensor, wherever that tensor starts in its storage.
struct Footprint {
  DType dtype = DType::U8;
  Window window;
  int64_t bytes = 0;    // from its first element to the end of its last; zero if it is empty
  bool dense = false;   // it reaches each of those bytes once
  bool opaque = false;  // `dtype` only carries a type that the IR lacks
  bool read = false;
  bool written = false;
};

class Collective;
struct Progress;
struct Trace;

// What all calls with one signature have in common.
struct Recipe {
  int64_t id = 0;     // never used twice
  uint64_t hash = 0;  // of the signature, and the same in every process
  std::string_view name;
  std::vector<Footprint> tensors;  // the arguments, then the new results
  int arguments = 0;
  bool is_only_lowered = false;  // no kernel of PyTorch's gives what `body` does
  bool takes_key = false;        // as its last scalar
  std::string reason;            // why it is not lowered

  // Parameter i is tensor i, and the outputs are the written tensors in order.
  std::optional<Graph> body;
  // PyTorch's CPU kernel. Its operands are the bytes of the arguments that are not empty, and its
  // results the bytes of the written tensors that are not.
  HostCall::Function library;
  // A replay has neither, and stands for these steps. Their slot i is the bytes of tensor i, their
  // other slots are temporaries, and their scalars are the call's.
  std::shared_ptr<const Trace> inner;
  std::shared_ptr<const Collective> collective;  // set if other ranks make this call too
};

inline int64_t new_recipe_id() {
  static std::atomic<int64_t> count = 0;
  return ++count;
}

// A storage, as one trace sees it.
struct Slot {
  BufferRef buffer;  // null if nothing was ever written, which reads as zeros
  int64_t bytes = 0;
  bool needed = false;    // someone may read it after the run
  bool borrowed = false;  // the buffer's memory is a CPU tensor's, and is never donated
};

struct Access {
  int32_t slot = -1;   // none for an empty tensor
  int64_t offset = 0;  // in bytes
};

struct Step {
  std::shared_ptr<const Recipe> recipe;
  int32_t first_access = 0;  // there is one for each of the recipe's tensors
  int32_t first_scalar = 0;
  int32_t site = -1;  // the user's source line, if anyone asked
};
using Steps = std::span<const Step>;

struct Trace {
  std::vector<Slot> slots;
  std::vector<Step> steps;
  std::vector<Access> accesses;
  std::vector<int64_t> scalars;
  std::vector<std::shared_ptr<Progress>> progress;  // of its collectives, until a run ends

  void append(std::shared_ptr<const Recipe> recipe, llvm::ArrayRef<Access> own_accesses,
              std::span<const int64_t> own_scalars = {}, int32_t site = -1) {
    steps.push_back({std::move(recipe), static_cast<int32_t>(accesses.size()),
                     static_cast<int32_t>(scalars.size()), site});
    accesses.insert(accesses.end(), own_accesses.begin(), own_accesses.end());
    scalars.insert(scalars.end(), own_scalars.begin(), own_scalars.end());
  }

  llvm::ArrayRef<Access> accesses_of(const Step& step) const {
    return llvm::ArrayRef(accesses).slice(step.first_access, step.recipe->tensors.size());
  }

  std::span<const int64_t> scalars_of(size_t position) const {
    const size_t end =
        position + 1 < steps.size() ? steps[position + 1].first_scalar : scalars.size();
    return std::span(scalars).first(end).subspan(steps[position].first_scalar);
  }

  // Calls visit(footprint, access) for each tensor of `step` that is not empty.
  template <typename Visit>
  void for_each_access(const Step& step, Visit visit) const {
    const Access* access = accesses.data() + step.first_access;
    for (const Footprint& footprint : step.recipe->tensors) {
      if (access->slot >= 0) visit(footprint, *access);
      ++access;
    }
  }
};

// Whether steps use their lowerings or, as the reference does, PyTorch's kernels.
enum class Route : uint8_t { Lowered, Library };

inline bool uses_body(const Recipe& recipe, Route route) {
  return recipe.body && (route == Route::Lowered || recipe.is_only_lowered);
}

// The step at this position among those being run threw `cause`, or failed a check if that is null.
struct StepFailed : std::exception {
  StepFailed(size_t position, std::exception_ptr cause)
      : position(position), cause(std::move(cause)) {}  // NOLINT(bugprone-throw-keyword-missing)
  size_t position;
  std::exception_ptr cause;
};

}  // namespace quickmatch::bridge
