#pragma once

#include "lazy/engine_lock.h"
#include "lazy/trace/trace.h"
#include "support/function_ref.h"
#include "support/lru_cache.h"

namespace quickmatch::bridge {

// The spec of a call that is no ATen operator, such as a collective. Graphs are cached by their
// calls' specs, so equal keys must keep giving the same one. `make` runs under the engine's mutex.
inline std::shared_ptr<const lazy::CallSpec> cached_call_spec(const std::string& key,
                                                              FunctionRef<lazy::CallSpec()> make) {
  static auto* const cache =
      new LruCache<std::string, std::shared_ptr<const lazy::CallSpec>>({.entries = 8192});
  const std::scoped_lock lock(lazy::engine_mutex());
  if (const auto* const known = cache->find(key)) return *known;
  return cache->insert(key, std::make_shared<const lazy::CallSpec>(make()));
}

}  // namespace quickmatch::bridge
