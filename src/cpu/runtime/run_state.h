// The memory and the threads of one run of a program.
#pragma once

#include <llvm/ADT/SmallVector.h>

#include <span>
#include <vector>

#include "cpu/ir/nest.h"
#include "cpu/runtime/buffer.h"

namespace quickmatch::cpu {

struct RunState {
  std::span<const Argument> arguments;
  std::span<const int64_t> scalars;
  const ThreadPool& pool;
  int threads = 1;
  llvm::SmallVector<char*, 8> addresses;    // of each array but the scratch ones
  llvm::SmallVector<HostMemory, 8> owners;  // of those that have memory of their own
  HostMemory arena;
  char* workspace = nullptr;  // for each thread, `workspace_bytes` of scratch and frames
  int64_t workspace_bytes = 0;
  std::vector<double>* stage_seconds = nullptr;  // if set, a launch times its first thread here

  void own(ArrayId id, HostMemory memory, int64_t offset = 0) {
    addresses[id] = static_cast<char*>(memory.get()) + offset;
    owners[id] = std::move(memory);
  }
};

}  // namespace quickmatch::cpu
