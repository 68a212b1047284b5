// Eager's strides for the result of a lowered operator that has no meta function.
#pragma once

#include "bridge/dispatch/arguments.h"

namespace quickmatch::bridge {

Dims result_strides(const Arguments& arguments, const std::vector<lowering::Call::Layout>& layouts,
                    int result, DimsRef shape);

}  // namespace quickmatch::bridge
