// Small executables that reinterpret an array as another type, or copy a part of it.
#pragma once

#include "pjrt/runtime/client.h"
#include "support/lru_cache.h"

namespace quickmatch::pjrt {

// Our buffers are untyped and PJRT's are typed, so a graph may read a buffer with another shape or
// dtype than it was written with. Converting it separately avoids recompiling that graph.
class Retyper {
 public:
  explicit Retyper(std::shared_ptr<Client> client) : client_(std::move(client)) {}

  Client& client() const { return *client_; }
  // A new array with the bytes of `source` from `offset` on.
  Array read(const Array& source, int64_t offset, const Type& type);

 private:
  static constexpr size_t kMaxExecutables = 512;

  LoadedExecutable executable_for(const Type& source, DType unit, const Type& type);

  std::shared_ptr<Client> client_;
  std::mutex mutex_;
  LruCache<std::string, LoadedExecutable> executables_{{.entries = kMaxExecutables}};
};

}  // namespace quickmatch::pjrt
