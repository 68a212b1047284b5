// How much memory this process may use, by which caches and allocations are sized.
#pragma once

#include <cstdint>
#include <string>

namespace quickmatch {

// The machine's memory, or the limit of the process's control group if that is less.
int64_t memory_limit();

// The least limit of the process's cgroup and its ancestors, in either version of cgroups, or
// INT64_MAX. `root` is the directory that holds `proc` and `sys`.
int64_t cgroup_memory_limit(const std::string& root);

}  // namespace quickmatch
