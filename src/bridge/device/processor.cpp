#include "bridge/device/processor.h"

#include <cpuinfo.h>

#include <algorithm>
#include <span>

#include "backend/settings.h"

namespace quickmatch::bridge {

cpu::Target host_target() {
  cpu::Target target = cpu::Target::host();
  if (!settings().dot_instruction.empty()) target.force_dot(settings().dot_instruction);
  if (!cpuinfo_initialize()) return target;
  const cpuinfo_processor& first = *cpuinfo_get_processor(0);
  // A cluster of small cores shares one cache.
  const auto set_share = [&](int64_t& bytes, const cpuinfo_cache* cache) {
    if (cache == nullptr || cache->size == 0) return;
    bytes = cache->size / std::max(1U, cache->processor_count / first.core->processor_count);
  };
  set_share(target.l1_bytes, first.cache.l1d);
  set_share(target.l2_bytes, first.cache.l2);
  return target;
}

int64_t last_level_cache_bytes() {
  if (!cpuinfo_initialize()) return 0;
  const auto total = [](const cpuinfo_cache* caches, size_t count) {
    int64_t bytes = 0;
    for (const cpuinfo_cache& cache : std::span(caches, count)) bytes += cache.size;
    return bytes;
  };
  return std::max({total(cpuinfo_get_l2_caches(), cpuinfo_get_l2_caches_count()),
                   total(cpuinfo_get_l3_caches(), cpuinfo_get_l3_caches_count()),
                   total(cpuinfo_get_l4_caches(), cpuinfo_get_l4_caches_count())});
}

}  // namespace quickmatch::bridge
