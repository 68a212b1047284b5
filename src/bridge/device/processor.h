// The host's processor. Its cores and caches come from cpuinfo, which PyTorch links and exports.
#pragma once

#include "cpu/target/target.h"

namespace quickmatch::bridge {

// What the CPU backend compiles for. Throws Error if QUICKMATCH_DOT names no instruction.
cpu::Target host_target();

// The size of the largest level of cache, summed over all cores. Zero if it is unknown.
int64_t last_level_cache_bytes();

}  // namespace quickmatch::bridge
