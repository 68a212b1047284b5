#include "cpu/schedule/shared_packs.h"

#include "cpu/schedule/cost_model.h"
#include "cpu/schedule/loop_order.h"
#include "cpu/schedule/tile_nest.h"

namespace quickmatch::cpu {
namespace {

ShortVector<int64_t, 16> key_of(const Nest& copy) {
  ShortVector<int64_t, 16> key = {copy.accesses[0].array, copy.schedule.columns(),
                                  copy.vector_axis()};
  for (const Axis& axis : copy.axes) key.push_back(axis.extent);
  for (const Access& access : copy.accesses) {
    key.append({static_cast<int64_t>(access.dtype), access.fields, access.offset});
    key.append(access.strides);
  }
  return key;
}

}  // namespace

SharedPacks::SharedPacks(Program& program, const Machine& machine)
    : program_(program),
      machine_(machine),
      prepack_bytes_left_(program.may_prepack ? machine.prepack_bytes : 0),
      readers_(program.arrays.size(), 0),
      bytes_prepacked_(program.arrays.size(), 0) {
  for (const Step& step : program.steps) {
    for_each_use(step, [&](ArrayId array, bool is_write) { readers_[array] += !is_write; });
  }
}

bool SharedPacks::share(Nest& nest, const PackRequest& request, std::vector<Step>& steps) {
  const Tuning& tuning = machine_.tuning();
  const Access& access = nest.accesses[request.access];
  const ArrayId source_id = access.array;
  const Array source = program_.arrays[source_id];
  const int64_t bytes = nest.points(access.axes()) * size_of(access.dtype);
  if ((source.kind != Array::Kind::Argument && !source.is_constant()) ||
      request.along != Loop::Vector || bytes > source.bytes) {
    return false;
  }
  // A batch of matrices that many kernels read is attention's queries or keys. No later run will
  // have those, and each kernel takes a slice of its own.
  const bool is_activation =
      source.kind == Array::Kind::Argument && !request.replaces_source &&
      (access.axes() & nest.axes_with(Role::Map) & ~nest.axes_with(Loop::Vector)) != 0 &&
      readers_[source_id] >= tuning.packing.min_kernels_to_share;
  if (is_activation && bytes < source.bytes) return false;
  const bool is_affordable =
      !is_activation && source.bytes <= prepack_bytes_left_ &&
      bytes_prepacked_[source_id] + bytes <= tuning.packing.max_prepacked_forms * source.bytes;
  // A copy that replaces its source costs no memory.
  const bool prepacks = source.is_constant() && (request.replaces_source || is_affordable);
  const bool runs_first = program_.arrays[nest.output().array].kind == Array::Kind::Prepacked;
  if (!prepacks && (runs_first || readers_[source_id] < tuning.packing.min_kernels_to_share)) {
    return false;
  }

  const ArrayId array =
      program_.add({.kind = prepacks ? Array::Kind::Prepacked : Array::Kind::Temporary,
                    .index = source.index,
                    .replaces_source = prepacks && request.replaces_source});
  Kernel kernel;
  Nest& copy = kernel.stages.emplace_back(pack(nest, request, program_, array, machine_.target));
  order_loops(copy, tuning);
  const auto [known, is_new] = copies_.try_emplace(key_of(copy), array);
  nest.accesses[request.access].array = known->second;
  if (is_new) {
    kernel.cycles = 2 * memory_cycles(copy, tuning);  // its shuffles take as long again
    tile_nest(kernel, {}, machine_);
    steps.emplace_back(std::move(kernel));
    if (prepacks && !request.replaces_source) {
      prepack_bytes_left_ -= program_.arrays[array].bytes;
      bytes_prepacked_[source_id] += bytes;
    }
  }
  return true;
}

}  // namespace quickmatch::cpu
