// Memory for tensors that are copied from the device.
#pragma once

#include <c10/core/Allocator.h>

namespace quickmatch::bridge {

// PyTorch's interface to support/allocator.h. With malloc, large blocks go back to the system, and
// a loop that reads a result would fault in fresh pages at every step.
c10::Allocator* caching_host_allocator();

}  // namespace quickmatch::bridge
