// Memory for tensors that are copied from the device.
#pragma once

#include <c10/core/Allocator.h>

namespace quickmatch::bridge {

// A CPU allocator that keeps a few large blocks for reuse: malloc would hand them back to the
// system, and a loop that reads a result would then fault in fresh pages at every step.
c10::Allocator* caching_host_allocator();

}  // namespace quickmatch::bridge
