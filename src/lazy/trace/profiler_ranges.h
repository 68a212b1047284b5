// The named ranges that a program opens for a profiler. A call runs long after its ranges have
// closed, so it keeps their number, and they are opened again around its kernel.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace quickmatch::lazy {

// A number for the nest of ranges that this thread is in. Zero is none.
uint16_t current_range();
// Returns what to give `leave_range`. Once the numbers run out, a new nest counts as its outer one.
uint16_t enter_range(const std::string& name);
void leave_range(uint16_t outer);

// The outermost first.
std::vector<std::string> range_names(uint16_t range);

}  // namespace quickmatch::lazy
