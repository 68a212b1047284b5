#include "cpu/memory/undo_log.h"

#include <algorithm>

namespace quickmatch::cpu {
namespace {

constexpr int64_t kSmallShare = 8;  // of an array, beyond which a copy of it costs little more

// How an array is written.
struct Writes {
  ArrayId copied_from = kNone;
  int edits = 0;
  bool is_other = false;
};

bool is_small_edit(const Kernel& kernel, const Program& program) {
  const Nest& nest = kernel.stages[0];
  const Access& target = nest.output();
  return kernel.stages.size() == 1 && nest.is_unfusable && nest.stores.size() == 1 &&
         !nest.has_reduction() &&
         kSmallShare * nest.points() * size_of(target.dtype) <= program.arrays[target.array].bytes;
}

std::vector<Writes> classify_writes(const Program& program) {
  std::vector<Writes> all_writes(program.arrays.size());
  for (const Step& step : program.steps) {
    const auto* kernel = std::get_if<Kernel>(&step);
    for_each_use(step, [&](ArrayId id, bool is_write) {
      if (!is_write) return;
      Writes& writes = all_writes[id];
      const ArrayId source = kernel == nullptr ? kNone : kernel->copied_array();
      if (source != kNone && (writes.copied_from == kNone || writes.copied_from == source)) {
        writes.copied_from = source;
      } else if (kernel != nullptr && is_small_edit(*kernel, program)) {
        ++writes.edits;
      } else {
        writes.is_other = true;
      }
    });
  }
  return all_writes;
}

// The nests that save from `old` what `edit` replaces, and that put it back in `argument`.
std::pair<Nest, Nest> save_and_restore(const Nest& edit, ArrayId old, ArrayId argument,
                                       Program& program) {
  Nest save = edit;
  Nest restore{.axes = edit.axes, .origin = edit.origin};
  for (Axis& axis : save.axes) axis.role = Role::Map;
  save.stores.clear();
  const auto keep = [&](ExprId value) {
    if (value == kNone) return kNone;
    const DType dtype = save.exprs[value].dtype;
    const Access entry{.array = program.add({.bytes = edit.points() * size_of(dtype)}),
                       .dtype = dtype,
                       .strides = row_major_strides(edit.window(edit.output()).shape)};
    save.store(entry, value);
    return restore.load(entry);
  };
  Access place = edit.output();
  place.is_write = false;
  place.array = old;
  const ExprId value = keep(save.load(place, edit.stores[0].indirect));
  const ExprId indirect = keep(edit.stores[0].indirect);
  place.array = argument;
  restore.store(place, value, indirect);
  save.prune();
  return {std::move(save), std::move(restore)};
}

Kernel kernel_of(Nest nest, Kernel::Kind kind) {
  Kernel kernel{.kind = kind};
  kernel.stages.push_back(std::move(nest));
  return kernel;
}

}  // namespace

void add_undo_log(Program& program) {
  const size_t last_failure = program.after_last_host_step();
  if (last_failure == 0 || std::ranges::none_of(program.arrays, &Array::is_donated)) return;
  const std::vector<Writes> all_writes = classify_writes(program);
  std::vector<ArrayId> arguments(all_writes.size(), kNone);  // that each array is an edited form of
  for (ArrayId id = 0; id < std::ssize(arguments); ++id) {
    if (program.arrays[id].is_donated) arguments[id] = id;
  }

  std::vector<std::pair<size_t, Nest>> saves;
  for (size_t position = 0; position < last_failure; ++position) {
    auto* kernel = std::get_if<Kernel>(&program.steps[position]);
    if (kernel == nullptr || kernel->copied_array() != kNone) continue;
    const ArrayId id = kernel->stages[0].output().array;
    const auto [old, edits, is_other] = all_writes[id];
    if (is_other || edits != 1 || old == kNone || arguments[old] == kNone ||
        program.arrays[old].bytes != program.arrays[id].bytes) {
      continue;
    }
    arguments[id] = arguments[old];
    program.arrays[id].is_undoable = true;
    kernel->kind = Kernel::Kind::UndoableEdit;
    auto [save, restore] = save_and_restore(kernel->stages[0], old, arguments[id], program);
    saves.emplace_back(position, std::move(save));
    program.steps.emplace_back(kernel_of(std::move(restore), Kernel::Kind::Undo));
  }
  if (saves.empty()) return;

  std::vector<Step> steps = std::exchange(program.steps, {});
  program.steps.reserve(steps.size() + saves.size());
  auto next = saves.begin();
  for (size_t position = 0; position < steps.size(); ++position) {
    if (next != saves.end() && next->first == position) {
      program.steps.emplace_back(kernel_of(std::move(next++->second), Kernel::Kind::Plain));
    }
    program.steps.push_back(std::move(steps[position]));
  }
}

}  // namespace quickmatch::cpu
