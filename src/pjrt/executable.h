// Compiles a plan's programs, and runs its steps.
#pragma once

#include "backend/backend.h"
#include "pjrt/partition.h"
#include "pjrt/runtime/retyper.h"

namespace quickmatch::pjrt {

std::shared_ptr<const Executable> make_executable(Plan plan, std::shared_ptr<Retyper> device);

}  // namespace quickmatch::pjrt
