// Compiles the device tasks of a partitioned graph, and runs all of its tasks in order.
#pragma once

#include "backend/backend.h"
#include "pjrt/partition.h"
#include "pjrt/runtime/retyper.h"

namespace quickmatch::pjrt {

std::shared_ptr<const Executable> make_executable(Partition partition,
                                                  std::shared_ptr<Retyper> device);

}  // namespace quickmatch::pjrt
