#include "bridge/dispatch/changing_shapes.h"

#include <array>

#include "bridge/device/backend_selection.h"
#include "lazy/mode.h"
#include "lazy/scheduler.h"

namespace quickmatch::bridge {
namespace {

constexpr size_t kMaxBytes = size_t{1} << 20;  // with more, compiled code can win back its planning
constexpr int kPatience = 32;                  // new sizes in one place of a shape

// The calls of one operator whose first tensors differ along one dimension alone.
struct Family {
  uint64_t hash = 0;
  int64_t last_size = 0;
  int changes = 0;
};

uint64_t mix(uint64_t hash, int64_t word) {
  return (hash ^ hash >> 29 ^ word) * 0x9e3779b97f4a7c15;
}

// A size that stays, as when a loop has settled, is worth a signature again.
bool note_shape(const Operator& op, const at::Tensor& tensor) {
  thread_local std::array<Family, 256> families;
  bool keeps_changing = false;
  for (int64_t varied = 0; varied < tensor.dim(); ++varied) {
    uint64_t hash = mix(op.id, static_cast<int64_t>(tensor.scalar_type()) << 32);
    for (int64_t dim = 0; dim < tensor.dim(); ++dim)
      hash = mix(hash, dim == varied ? -1 : tensor.size(dim));
    Family& family = families[hash >> 56];
    // Most shapes are met once, and must not push out a family that is in use.
    if (family.hash != hash) {
      family.changes -= kPatience / 4;
      if (family.changes > 0) continue;
      family = {hash};
    }
    if (std::exchange(family.last_size, tensor.size(varied)) == tensor.size(varied)) continue;
    family.changes = std::min(family.changes + 1, 2 * kPatience);
    keeps_changing |= family.changes > kPatience;
  }
  return keeps_changing;
}

bool maps_tensors_to_tensors(const Arguments& arguments) {
  const c10::OperatorHandle handle = arguments.op.handle();
  const auto is_tensor = [](const c10::Argument& each) {
    return each.type()->kind() == c10::TypeKind::TensorType;
  };
  return std::ranges::all_of(handle.schema().returns(), is_tensor) &&
         std::ranges::none_of(arguments.values, &c10::IValue::isDevice) &&
         handle.hasComputedKernelForDispatchKey(c10::DispatchKey::CPU);
}

}  // namespace

bool is_better_run_at_once(const Arguments& arguments) {
  const Operator& op = arguments.op;
  if (!op.is_aten || op.is_random || op.returns_views || arguments.tensors.empty() ||
      op.grows_in_place || arguments.state.is_deterministic || lazy::mode() != Mode::Compile ||
      runs_on_plugin() || std::ranges::any_of(op.parameters, &Operator::Parameter::is_written)) {
    return false;
  }
  size_t bytes = 0;
  for (const auto& [tensor, place] : arguments.tensors) {
    if (tensor->numel() == 0) return false;
    bytes += tensor->nbytes();
  }
  const auto is_pending = [](const Arguments::DeviceTensor& each) {
    return lazy::is_pending(*locate(*each.tensor, 1).storage);
  };
  return bytes <= kMaxBytes && lazy::is_idle() &&
         std::ranges::none_of(arguments.tensors, is_pending) &&
         note_shape(op, *arguments.tensors[0].tensor) && maps_tensors_to_tensors(arguments);
}

}  // namespace quickmatch::bridge
