#pragma once

#include <torch/library.h>

#include <list>

namespace quickmatch::bridge {

// A library in which to register kernels for `key`: of the operators in `space`, or for all
// operators if that is "_". It is never destroyed, so no thread finds a kernel gone while the
// process exits.
inline torch::Library& kernels_for(c10::DispatchKey key, const char* space = "aten") {
  static auto* const all = new std::list<torch::Library>;
  return all->emplace_back(torch::Library::IMPL, space, key, "quickmatch", 0);
}

}  // namespace quickmatch::bridge
