// Shards tensors over the devices of a plugin, for SPMD. The plugin's compiler does the rest.
#pragma once

#include <ATen/core/Tensor.h>

#include "ir/sharding.h"

namespace quickmatch::bridge {

// How many devices share the graphs of this process. This starts the backend.
int spmd_device_count();

// These need several. A tensor that has its value moves at once, and any other when it is computed.
void shard(const at::Tensor& tensor, const Sharding& sharding);
// Computes the tensor, and returns its sharding and the bytes that it takes on each device.
std::pair<Sharding, Dims> placement_of(const at::Tensor& tensor);

}  // namespace quickmatch::bridge
