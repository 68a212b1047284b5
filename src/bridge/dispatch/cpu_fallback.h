// Runs PyTorch's CPU kernels on the device's memory: from inside a graph, or eagerly.
#pragma once

#include "bridge/dispatch/result_metadata.h"

namespace quickmatch::bridge {

// The function for CallSpec::fallback. The rest of `signature` must be complete.
HostCall::Function fallback_function(const Arguments& arguments, const Signature& signature);

// Flushes what the call's tensors wait for, and runs its CPU kernel with their real aliasing, so it
// raises whatever eager raises. Returns the results on the device, as record_call does, and
// describes them in `metadata` if that is given.
Stack run_on_cpu(const Arguments& arguments, ResultMetadata* metadata = nullptr);

}  // namespace quickmatch::bridge
