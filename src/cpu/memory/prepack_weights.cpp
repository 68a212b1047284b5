#include "cpu/memory/prepack_weights.h"

#include <algorithm>

namespace quickmatch::cpu {
namespace {

// Stand-ins for the index of the argument that an array is derived from.
constexpr int32_t kOnlyLiterals = -1;
constexpr int32_t kChanging = -2;

int32_t combined(int32_t first, int32_t second) {
  if (first == kOnlyLiterals || first == second) return second;
  return second == kOnlyLiterals ? first : kChanging;
}

std::vector<int32_t> find_sources(const Program& program) {
  std::vector<int32_t> sources;
  for (const Array& array : program.arrays) {
    const bool is_internal = array.kind == Array::Kind::Temporary && !array.is_output;
    sources.push_back(array.is_constant() ? array.index : is_internal ? kOnlyLiterals : kChanging);
  }
  for (const Step& step : program.steps) {
    const auto* kernel = std::get_if<Kernel>(&step);
    int32_t source =
        kernel == nullptr || kernel->stages[0].has_reduction() ? kChanging : kOnlyLiterals;
    for_each_use(step, [&](ArrayId id, bool is_write) {
      if (source == kChanging) return;
      if (!is_write) source = combined(source, sources[id]);
      if (is_write && id != kernel->stages[0].output().array) source = kChanging;
    });
    for_each_use(step, [&](ArrayId id, bool is_write) {
      if (is_write) sources[id] = combined(sources[id], source);
    });
  }
  return sources;
}

}  // namespace

void prepack_weights(Program& program, const Machine& machine) {
  int64_t weight_bytes = 0;
  for (const Array& array : program.arrays) weight_bytes += array.is_constant() ? array.bytes : 0;
  program.may_prepack = weight_bytes <= machine.prepack_bytes;
  if (!program.may_prepack) return;

  const std::vector<int32_t> sources = find_sources(program);
  int64_t bytes_left = machine.prepack_bytes;
  bool has_prepacked = false;
  const auto prepack = [&](ArrayId id, int32_t source) {
    Array& array = program.arrays[id];
    if (array.kind != Array::Kind::Temporary) return;
    array.kind = Array::Kind::Prepacked;
    array.index = source;
    bytes_left -= array.bytes;
    has_prepacked = true;
  };
  const auto is_prepack = [&](const Step& step) { return program.is_prepack_step(step); };

  for (const Step& step : llvm::reverse(program.steps)) {
    const auto* kernel = std::get_if<Kernel>(&step);
    if (kernel == nullptr) continue;
    const Nest& nest = kernel->stages[0];
    if (is_prepack(step)) {
      const int32_t source = program.arrays[nest.output().array].index;
      for_each_use(nest, [&](ArrayId id, bool /*is_write*/) { prepack(id, source); });
      continue;
    }
    const Matmul matmul = match_matmul(nest, unit_axis(nest.output()));
    if (matmul.panel == kNone || matmul.broadcast == kNone) continue;
    const ArrayId panel = nest.accesses[matmul.panel].array;
    if (sources[panel] >= 0 && program.arrays[panel].bytes <= bytes_left)
      prepack(panel, sources[panel]);
  }
  if (has_prepacked) std::ranges::stable_partition(program.steps, is_prepack);
}

}  // namespace quickmatch::cpu
