#include "bridge/distributed/sharding.h"

#include "bridge/device/backend_selection.h"
#include "bridge/device/tensors.h"
#include "bridge/distributed/call_specs.h"
#include "ir/builder.h"
#include "lazy/trace/moving_window.h"
#include "pjrt/backend.h"
#include "support/hash.h"

namespace quickmatch::bridge {
namespace {

pjrt::PluginBackend& as_plugin(Backend& backend) {
  return static_cast<pjrt::PluginBackend&>(backend);
}

// A graph hits the executable cache only if its calls have the same CallSpecs as before.
std::shared_ptr<const lazy::CallSpec> annotation(lazy::Footprint tensor, const Sharding& sharding) {
  const Type type{tensor.dtype, tensor.window.shape};
  Dims ints = sharding.tiles;
  ints.append(sharding.devices);
  const std::string key = join_text(type, Listed{tensor.window.strides}, Listed{ints});
  return cached_call_spec(key, [&] {
    tensor.read = tensor.written = true;
    lazy::CallSpec spec{.id = lazy::new_spec_id(),
                        .hash = hash_bytes(key),
                        .name = "mark_sharding",
                        .tensors = {std::move(tensor)},
                        .arguments = 1,
                        .is_only_lowered = true};
    Graph& body = spec.body.emplace();
    body.outputs = {append(body, {Op::Shard, type, {parameter(body, 0, type).id()}, ints}).id()};
    return spec;
  });
}

// A storage is an array in memory order. That has the dimensions of a tensor that is all of it.
struct StoredArray {
  StoredArray(const lazy::Footprint& tensor, int64_t storage_bytes)
      : is_tensor(tensor.dense && !tensor.opaque && tensor.bytes == storage_bytes),
        order(lazy::memory_order(tensor.window)),
        type{tensor.dtype, {}} {
    for (const int64_t dim : order) type.shape.push_back(tensor.window.shape[dim]);
  }

  bool is_tensor;
  Dims order;
  Type type;
};

// The same layout, for an array whose dimension d is dimension order[d] of the given one.
Sharding permuted(const Sharding& sharding, DimsRef order) {
  if (!sharding.is_set()) return sharding;
  Sharding result;
  Dims starts{0};
  for (const int64_t dim : order) {
    result.tiles.push_back(sharding.tiles[dim]);
    const int64_t step = product(DimsRef(sharding.tiles).drop_front(dim + 1)) * sharding.replicas();
    for (const int64_t start : std::exchange(starts, {})) {
      for (int64_t index = 0; index < sharding.tiles[dim]; ++index)
        starts.push_back(start + index * step);
    }
  }
  for (const int64_t start : starts)
    result.devices.append(DimsRef(sharding.devices).slice(start, sharding.replicas()));
  return result;
}

}  // namespace

int spmd_device_count() { return runs_on_plugin() ? as_plugin(backend()).device_count() : 1; }

void shard(const at::Tensor& tensor, const Sharding& sharding) {
  require_on_device(tensor, "mark_sharding");
  const lazy::Footprint footprint = Geometry::of(tensor).footprint();
  const lazy::Location location = locate(tensor, footprint.bytes);
  // An expanded tensor has no memory of its own to shard.
  if (location.storage == nullptr || footprint.opaque ||
      footprint.bytes < static_cast<int64_t>(tensor.nbytes()))
    return;
  lazy::Storage& storage = *location.storage;
  const StoredArray array(footprint, storage.bytes);
  if (!array.is_tensor) return lazy::record(annotation(footprint, sharding), {&location, 1}, {});

  const Sharding stored = permuted(sharding, array.order);
  const auto whole = annotation(lazy::Footprint::contiguous(array.type), stored);
  const bool has_value = !lazy::is_capturing() && !lazy::is_pending(storage);
  if (const BufferRef old = has_value ? lazy::contents(storage) : nullptr) {
    lazy::set_contents(storage, with_backend([&](Backend& backend) {
                         return as_plugin(backend).shard(*old, array.type, stored);
                       }));
  } else {
    lazy::record(whole, {&location, 1}, {});
  }
  const lazy::EngineLock lock(lazy::engine_mutex());
  storage.epilogue = whole;
}

std::pair<Sharding, Dims> placement_of(const at::Tensor& tensor) {
  require_on_device(tensor, "sharding");
  const lazy::Footprint footprint = Geometry::of(tensor).footprint();
  lazy::Storage* const storage = locate(tensor, footprint.bytes).storage;
  const BufferRef buffer = storage != nullptr ? lazy::contents(*storage) : nullptr;
  if (!buffer) return {{}, Dims(spmd_device_count(), 0)};
  const StoredArray array(footprint, storage->bytes);
  if (!array.is_tensor) return placement_of(tensor.clone());
  const auto [stored, bytes] = with_backend(
      [&](Backend& backend) { return as_plugin(backend).placement(*buffer, array.type); });
  return {permuted(stored, inverse_permutation(array.order)), bytes};
}

}  // namespace quickmatch::bridge
