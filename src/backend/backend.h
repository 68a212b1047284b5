// The interface of a backend: memory on a device, and a compiler whose executables run there.
#pragma once

#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "ir/graph.h"
#include "support/errors.h"

namespace quickmatch {

// A Check node met a false condition.
class CheckFailed : public Error {
 public:
  explicit CheckFailed(int32_t origin) : Error("a check failed at run time"), origin(origin) {}
  int32_t origin;
};

// A backend declines a graph, because running its operations one by one would be quicker than
// compiling it, until that has been done this many times.
class SlowToCompile : public Error {
 public:
  explicit SlowToCompile(int64_t runs) : Error("it is slow to compile"), break_even_runs(runs) {}
  int64_t break_even_runs;
};

// Immutable bytes on a device. An update in place yields a new Buffer that takes over the memory.
// So whatever a backend derives from the bytes, such as prepacked weights, can be kept with the
// Buffer. A Buffer keeps alive whatever it needs of its backend.
class Buffer {
 public:
  virtual ~Buffer() = default;
  virtual int64_t size() const = 0;
  // The bytes, which nobody may write, or null if the host must use `download`.
  virtual HostMemory host_memory() const = 0;
  // The bytes, if the host has them without waiting for a device. Otherwise null.
  virtual HostMemory bytes_at_hand() const { return host_memory(); }
  virtual void download(int64_t offset, int64_t bytes, void* destination) const = 0;
};
using BufferRef = std::shared_ptr<Buffer>;

// The value of a Parameter: the bytes of `buffer` from `offset` on. For a donated parameter the
// offset is zero, no other argument has that buffer, and nobody reads it after a successful run.
struct Argument {
  BufferRef buffer;
  int64_t offset = 0;
  int32_t successor = -1;  // the output that is the same storage's next value, if any
};

// A kernel's tasks, in order. Its threads would take equal runs of them, and then help each other.
struct TaskTimes {
  int threads = 1;
  int first_thread = 0;
  bool joins_previous = false;  // there is no barrier between that kernel and this one
  std::vector<double> seconds;
};

// Notified of each kernel or host call of a run, by a backend that can see them.
class KernelObserver {
 public:
  virtual ~KernelObserver() = default;
  // `origins` are those of the nodes that the kernel materializes, not of those that it inlines.
  // `producers` are the positions, in this run, of the kernels whose results it uses.
  // If it returns a place for their times, the kernel's tasks run one at a time.
  virtual TaskTimes* begin(std::span<const int32_t> origins,
                           std::span<const int32_t> producers) = 0;
  virtual void end() = 0;
};

struct RunOptions {
  // Called now and then, at most once every few milliseconds. It may throw to stop the run. A run
  // that can no longer be undone then returns as if it had ended, and is finished before any buffer
  // is next used. So the caller must keep the exception itself.
  std::function<void()> poll;
  KernelObserver* observer = nullptr;
};

class Executable {
 public:
  virtual ~Executable() = default;

  // Returns a buffer of its own for each output. A run is a transaction: if it throws (CheckFailed,
  // OutOfMemory, or whatever a host call or `poll` threw), every argument is as it was, donated or
  // not. Any number of threads may run one executable at once, and a host call may start a run.
  virtual std::vector<BufferRef> run(std::span<const Argument> arguments,
                                     std::span<const int64_t> scalars,
                                     const RunOptions& options) const = 0;

  // Roughly how much host memory this object holds, for caches to bound themselves by.
  virtual int64_t footprint() const = 0;
};

class Backend {
 public:
  virtual ~Backend() = default;

  virtual BufferRef upload(const void* data, const Type& type) = 0;
  // Like `upload`, but may keep the memory, which nothing else writes, instead of copying it.
  virtual BufferRef adopt(HostMemory data, const Type& type) = 0;
  // Takes a graph straight from the builder, and runs the passes on it.
  virtual std::shared_ptr<const Executable> compile(Graph graph) = 0;
  // A run may return as soon as only a fault of the device could still stop it. This waits for such
  // runs, and throws their first fault. Reading a buffer also waits. After such a fault, each
  // argument's successor has the argument's bytes, and reading any other output throws.
  virtual void synchronize() {}
  // How many of the host's threads a run keeps busy. A WorkerPool can stand in for them.
  virtual int host_threads() const { return 1; }
  // Whether graphs that differ only in a few lengths share their compiled code.
  virtual bool pads_lengths() const { return false; }
};

}  // namespace quickmatch
