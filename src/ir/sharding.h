// How an array is laid out over several devices.
#pragma once

#include "ir/type.h"

namespace quickmatch {

// The array is cut into tiles of one shape, so the last along a dimension may stick out.
struct Sharding {
  Dims tiles;    // their number along each dimension
  Dims devices;  // for each tile in row-major order, the devices that hold a replica of it

  // From the ints of a Shard node.
  static Sharding of(DimsRef ints, int rank) {
    return {Dims(ints.take_front(rank)), Dims(ints.drop_front(rank))};
  }
  bool operator==(const Sharding&) const = default;

  // If it is not set, each device holds the whole array, though nobody has asked for that.
  bool is_set() const { return !devices.empty(); }
  bool is_split() const { return product(tiles) > 1; }
  int64_t replicas() const { return std::ssize(devices) / product(tiles); }

  Dims tile_shape(DimsRef shape) const {
    Dims tile(shape);
    for (size_t dim = 0; dim < tiles.size(); ++dim)
      tile[dim] = (shape[dim] + tiles[dim] - 1) / tiles[dim];
    return tile;
  }
  // The index in the array at which a tile starts.
  Dims tile_origin(DimsRef shape, int64_t tile) const {
    Dims origin = tile_shape(shape);
    for (size_t dim = tiles.size(); dim-- > 0; tile /= tiles[dim]) origin[dim] *= tile % tiles[dim];
    return origin;
  }
};

}  // namespace quickmatch
