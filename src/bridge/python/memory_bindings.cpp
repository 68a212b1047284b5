// The part of quickmatch._C that shares, resizes and measures the device's memory.
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/utils/pybind.h>

#include "bridge/device/transfers.h"
#include "bridge/python/bindings.h"
#include "lazy/storage_registry.h"
#include "support/memory_limit.h"

namespace quickmatch::bridge {
namespace {

void resize_bytes(const c10::Storage& storage, int64_t bytes) {
  if (std::cmp_not_equal(storage.nbytes(), bytes)) resize_storage(storage, bytes, at::kByte);
}

// The profiler's tables have no column for this device, whose memory is mostly the host's.
void tell_profiler(void* memory, int64_t bytes, int64_t total) {
  c10::reportMemoryUsageToProfiler(memory, bytes, total, 0, c10::kCPU);
}

}  // namespace

void bind_memory(pybind11::module_& module) {
  set_allocation_listener(tell_profiler);
  module.def("resize_storage", torch::wrap_pybind_function(resize_bytes));
  module.def("host_alias", torch::wrap_pybind_function(host_alias));
  module.def("bytes_in_use", lazy::bytes_in_use);
  module.def("memory_limit", memory_limit);
  module.def("allocated_bytes", allocated_bytes);
  module.def("peak_allocated_bytes", peak_allocated_bytes);
  module.def("reset_peak_allocated_bytes", reset_peak_allocated_bytes);
  module.def("release_cached_memory", release_cached_memory);
}

}  // namespace quickmatch::bridge
