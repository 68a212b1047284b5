// The device's back end, which is chosen from the settings when the device is first used.
#pragma once

#include "backend/backend.h"

namespace quickmatch::bridge {

// Starts it if need be; if that throws, the next call tries again. It is never destroyed.
Backend& backend();

// Whether that is a PJRT plugin, and not our own compiler.
bool runs_on_plugin();

// As Buffer::download, which may wait for a run: so without the interpreter's lock.
void download(const Buffer& buffer, int64_t offset, int64_t bytes, void* destination);

// Waits for the runs that are under way, and starts nothing.
void wait_for_backend();

}  // namespace quickmatch::bridge
