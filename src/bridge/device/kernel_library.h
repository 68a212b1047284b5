#pragma once

#include <torch/library.h>

#include <list>

namespace quickmatch::bridge {

// A place to register kernels for `key`: ATen's, or fallbacks if `space` is "_". It is never
// destroyed, so that no thread finds a kernel gone while the process exits.
inline torch::Library& kernels_for(c10::DispatchKey key, const char* space = "aten") {
  static auto* const all = new std::list<torch::Library>;
  return all->emplace_back(torch::Library::IMPL, space, key, "quickmatch", 0);
}

}  // namespace quickmatch::bridge
