// The CPU back end: our own compiler, and an executor that runs on the caller's thread.
#pragma once

#include <functional>
#include <memory>

#include "backend/backend.h"
#include "cpu/target/target.h"

namespace quickmatch::cpu {

// The embedder's thread pool. We start no pool of our own: two would fight for the cores.
struct ThreadPool {
  std::function<int()> size = [] { return 1; };
  // Calls work(0) to work(count - 1), at once if it can, and returns when all have returned.
  std::function<void(int count, const std::function<void(int)>& work)> run =
      [](int count, const std::function<void(int)>& work) {
        for (int index = 0; index < count; ++index) work(index);
      };
};

std::shared_ptr<Backend> make_backend(ThreadPool pool, Target target = Target::host());

}  // namespace quickmatch::cpu
