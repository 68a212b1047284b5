#include "pjrt/runtime/result_shardings.h"

#include "pjrt/runtime/protobuf.h"
#include "support/errors.h"

namespace quickmatch::pjrt {
namespace {

using protobuf::integers;
using protobuf::messages;

// The fields' numbers in XLA's hlo.proto and xla_data.proto.
constexpr int kModule = 1, kOutputSharding = 12;
constexpr int kType = 1, kTiles = 3, kDevices = 4, kElements = 5, kLastDimReplicates = 6;
constexpr int kIotaShape = 9, kIotaOrder = 10;
constexpr int64_t kReplicated = 0, kTuple = 2, kTiled = 3;

int64_t integer_or_zero(std::string_view message, int field) {
  const Dims values = integers(message, field);
  return values.empty() ? 0 : values.back();
}

// 0, 1, 2, ... in an array of `shape`, which is then transposed.
Dims transposed_iota(DimsRef shape, DimsRef order) {
  Dims numbers{0};
  for (const int64_t dim : order) {
    Dims longer;
    for (const int64_t start : numbers) {
      for (int64_t index = 0; index < shape[dim]; ++index)
        longer.push_back(start + index * product(shape.drop_front(dim + 1)));
    }
    numbers = longer;
  }
  return numbers;
}

Sharding parse(std::string_view message) {
  const int64_t type = integer_or_zero(message, kType);
  if (type == kReplicated) return {};
  require(type == kTiled, "the plugin has sharded a result in an unknown way");
  Sharding sharding{integers(message, kTiles), integers(message, kDevices)};
  if (sharding.devices.empty())
    sharding.devices =
        transposed_iota(integers(message, kIotaShape), integers(message, kIotaOrder));
  if (integer_or_zero(message, kLastDimReplicates) != 0) sharding.tiles.pop_back();
  return sharding;
}

}  // namespace

std::vector<Sharding> result_shardings(std::string_view program, std::string_view format) {
  if (format != "hlo") program = messages(program, kModule).at(0);
  std::vector<Sharding> all;
  for (const std::string_view output : messages(program, kOutputSharding)) {
    if (integer_or_zero(output, kType) != kTuple) all.push_back(parse(output));
    for (const std::string_view element : messages(output, kElements))
      all.push_back(parse(element));
  }
  return all;
}

}  // namespace quickmatch::pjrt
