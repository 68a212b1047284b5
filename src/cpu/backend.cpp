#include "cpu/backend.h"

#include "cpu/runtime/buffer.h"
#include "cpu/runtime/suspended_runs.h"
#include "cpu/specialize.h"
#include "support/allocator.h"
#include "support/worker_pool.h"

namespace quickmatch::cpu {
namespace {

// A thread that has a WorkerPool uses that instead.
ThreadPool with_worker_pools(const ThreadPool& pool) {
  return {[size = pool.size] {
            const int own = WorkerPool::current_size();
            return own > 0 ? own : size();
          },
          [run = pool.run](int count, const std::function<void(int)>& work) {
            WorkerPool::current_size() > 0 ? WorkerPool::run(count, work) : run(count, work);
          }};
}

class CpuBackend final : public Backend {
 public:
  CpuBackend(const ThreadPool& pool, Target target, Warn warn)
      : pool_(std::make_shared<const ThreadPool>(with_worker_pools(pool))),
        compiler_(std::make_shared<Compiler>(pool_, std::move(target), std::move(warn))) {}

  BufferRef upload(const void* data, const Type& type) override {
    // Libraries keep a byte for each weight of four bits. A model must fit before its first run.
    constexpr int64_t kMinHalvedBytes = int64_t{64} << 10;
    if (type.dtype == DType::I8 && type.bytes() >= kMinHalvedBytes) {
      const std::span bytes(static_cast<const uint8_t*>(data), type.bytes());
      if (BufferRef halved = HostBuffer::of_nibbles(bytes, pool_)) return halved;
    }
    HostMemory memory = allocate(type.bytes());
    copy_bytes(memory.get(), data, type.bytes(), *pool_);
    return std::make_shared<HostBuffer>(std::move(memory), type.bytes(), pool_);
  }

  BufferRef adopt(HostMemory data, const Type& type) override {
    const auto buffer = std::make_shared<HostBuffer>(with_read_slack(std::move(data), type.bytes()),
                                                     type.bytes(), pool_);
    buffer->mark_adopted();
    return buffer;
  }

  std::shared_ptr<const Executable> compile(Graph graph) override {
    return compile_specialized(std::move(graph), compiler_);
  }

  void synchronize() override { finish_suspended_runs(); }
  int host_threads() const override { return pool_->size(); }

 private:
  PoolRef pool_;
  std::shared_ptr<Compiler> compiler_;
};

}  // namespace

std::shared_ptr<Backend> make_backend(const ThreadPool& pool, Target target, Warn warn) {
  return std::make_shared<CpuBackend>(pool, std::move(target), std::move(warn));
}

}  // namespace quickmatch::cpu
