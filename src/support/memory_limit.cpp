#include "support/memory_limit.h"

#include <unistd.h>

#include <algorithm>
#include <fstream>

namespace quickmatch {

int64_t cgroup_memory_limit(const std::string& root) {
  int64_t least = INT64_MAX;
  std::ifstream groups(root + "/proc/self/cgroup");
  for (std::string id, controllers, group; std::getline(groups, id, ':') &&
                                           std::getline(groups, controllers, ':') &&
                                           std::getline(groups, group);) {
    if (!controllers.empty() && controllers != "memory") continue;
    const std::string mount =
        root + (controllers.empty() ? "/sys/fs/cgroup" : "/sys/fs/cgroup/memory");
    const char* const file = controllers.empty() ? "/memory.max" : "/memory.limit_in_bytes";
    // A container may see its own group at the top, and not under the path that it is told.
    for (size_t end = group.size(); end != std::string::npos; end = group.rfind('/')) {
      group.resize(end);
      if (int64_t limit = 0; std::ifstream(std::string(mount).append(group).append(file)) >> limit)
        least = std::min(least, limit);
    }
  }
  return least;
}

int64_t memory_limit() {
  static const int64_t bytes =
      std::min<int64_t>(sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE), cgroup_memory_limit(""));
  return bytes;
}

}  // namespace quickmatch
