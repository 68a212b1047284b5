// Memory for CPU tensors that are copied from the device, or that the device takes over.
#pragma once

#include <c10/core/Allocator.h>
#include <c10/core/Storage.h>

namespace quickmatch::bridge {

// PyTorch's interface to support/allocator.h. With malloc, large blocks go back to the system, and
// a loop that reads a result would fault in fresh pages at every step.
c10::Allocator* caching_host_allocator();

// From now on, PyTorch's CPU allocator leaves kReadSlack after each large block. Kernels can then
// read a fallback's result where it lies. A program that has set its own allocator keeps that.
void pad_cpu_allocations();
bool has_read_slack(const c10::Storage& storage);

}  // namespace quickmatch::bridge
