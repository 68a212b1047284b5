// The device's backend, which is chosen from the settings when the device is first used.
#pragma once

#include <c10/util/Exception.h>

#include "backend/backend.h"
#include "lazy/engine_lock.h"
#include "pjrt/selection.h"

namespace quickmatch::bridge {

// Starts the backend if necessary. If that throws, the next call tries again. It is never
// destroyed.
Backend& backend();
// Whether the backend is a PJRT plugin rather than our own compiler. This starts it too.
bool runs_on_plugin();
const std::string& backend_description();

// These do not start the backend.
bool backend_is_started();
std::string_view device_type();
pjrt::Selection selection();
void set_package_directories(const std::vector<std::string>& directories);
// Waits for the runs in progress.
void wait_for_backend();

// Calls work(backend) without the GIL, and raises PyTorch's exception if it runs out of memory.
template <typename Work>
auto with_backend(Work work) {
  try {
    const lazy::BlockingScope blocking;
    return work(backend());
  } catch (const OutOfMemory& error) {
    C10_THROW_ERROR(OutOfMemoryError, error.what());
  }
}

}  // namespace quickmatch::bridge
