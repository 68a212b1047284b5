// The checking mode: compiled results beside those of PyTorch's own kernels.
#pragma once

#include "lazy/trace.h"

namespace quickmatch::bridge {

// Like `execute` on the whole trace, which ends with the reference's results. If the compiled ones
// differ, returns an Error that names the first operation to disagree.
std::exception_ptr execute_checked(Trace& trace);

}  // namespace quickmatch::bridge
