// The threads that run kernels: usually the embedder's, since two pools would compete for cores.
#pragma once

#include <functional>
#include <memory>

namespace quickmatch::cpu {

struct ThreadPool {
  std::function<int()> size = [] { return 1; };
  // Calls work(0) to work(count - 1), in parallel if it can, and returns when all have returned.
  // The others may wait for work(0), so it must not be queued behind them.
  std::function<void(int count, const std::function<void(int)>& work)> run =
      [](int count, const std::function<void(int)>& work) {
        for (int index = 0; index < count; ++index) work(index);
      };
};

using PoolRef = std::shared_ptr<const ThreadPool>;

}  // namespace quickmatch::cpu
