#include "pjrt/runtime/compile_options.h"

#include "pjrt/runtime/protobuf.h"

namespace quickmatch::pjrt {
namespace {

using protobuf::bytes;
using protobuf::integer;

// The fields' numbers in XLA's compile_options.proto and xla_data.proto.
constexpr int kBuildOptions = 3, kOverrides = 7;
constexpr int kDeviceOrdinal = 1, kReplicas = 4, kPartitions = 5, kDeviceAssignment = 9;
constexpr int kUsesSpmd = 6, kPropagatesToOutput = 12;
constexpr int kReplicaCount = 1, kComputationCount = 2, kComputationDevices = 3, kDeviceIds = 1;
constexpr int kKey = 1, kValue = 2, kBool = 2;

std::string turn_off(const std::string& flag) {
  return bytes(kOverrides, bytes(kKey, flag) + bytes(kValue, integer(kBool, 0)));
}

}  // namespace

std::string compile_options(std::string_view platform, DimsRef device_ids, Span<Sharding> results) {
  const int64_t count = std::ssize(device_ids);
  std::string assignment = integer(kReplicaCount, 1) + integer(kComputationCount, count);
  for (const int64_t id : device_ids)
    assignment += bytes(kComputationDevices, integer(kDeviceIds, id));
  std::string build = integer(kDeviceOrdinal, -1) + integer(kReplicas, 1) +
                      integer(kPartitions, count) + bytes(kDeviceAssignment, assignment);
  if (count > 1) build += integer(kUsesSpmd, 1);
  for (const Sharding& each : results) build += integer(kPropagatesToOutput, each.is_set() ? 0 : 1);
  std::string options = bytes(kBuildOptions, build);
  // Without these, XLA would skip roundings to half precision, and lose NaNs in min and max. A
  // compiler that is not XLA might refuse its flags.
  if (platform == "cpu" || platform == "cuda" || platform == "tpu") {
    options += turn_off("xla_allow_excess_precision");
  }
  if (platform == "cpu") options += turn_off("xla_cpu_enable_fast_min_max");
  return options;
}

}  // namespace quickmatch::pjrt
