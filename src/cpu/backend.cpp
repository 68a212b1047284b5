#include "cpu/backend.h"

#include <algorithm>

#include "cpu/jit/jit.h"
#include "cpu/pipeline.h"
#include "cpu/runtime/buffer.h"
#include "cpu/runtime/executable.h"
#include "support/allocator.h"

namespace quickmatch::cpu {
namespace {

// Beyond this, holding weights twice costs a user more than packing them in each run does.
constexpr int64_t kMaxPrepackedModelBytes = int64_t{1} << 30;

class CpuBackend final : public Backend {
 public:
  CpuBackend(ThreadPool pool, Target target)
      : pool_(std::make_shared<const ThreadPool>(std::move(pool))),
        target_(std::move(target)),
        jit_(target_) {}

  BufferRef upload(const void* data, const Type& type) override {
    HostMemory memory = allocate(type.bytes());
    copy_bytes(memory.get(), data, type.bytes(), *pool_);
    return std::make_shared<HostBuffer>(std::move(memory), type.bytes(), pool_);
  }

  BufferRef adopt(HostMemory data, const Type& type) override {
    return std::make_shared<HostBuffer>(with_read_slack(std::move(data), type.bytes()),
                                        type.bytes(), pool_);
  }

  std::shared_ptr<const Executable> compile(Graph graph) override {
    const Machine machine{target_, std::max(1, pool_->size()),
                          std::min(prepack_budget(), kMaxPrepackedModelBytes)};
    const Program program = plan(std::move(graph), machine);

    return make_executable(program, jit_, target_, pool_);
  }

 private:
  PoolRef pool_;
  Target target_;
  Jit jit_;
};

}  // namespace

std::shared_ptr<Backend> make_backend(ThreadPool pool, Target target) {
  return std::make_shared<CpuBackend>(std::move(pool), std::move(target));
}

}  // namespace quickmatch::cpu
