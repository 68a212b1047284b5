// Runs a compiled program, and holds its backend to its promises about the arguments.
#pragma once

#include "backend/backend.h"
#include "cpu/runtime/thread_pool.h"
#include "harness/random_graph.h"

namespace quickmatch::testing {

class Harness {
 public:
  Harness(Backend& backend, const RandomCase& program);

  std::vector<Array> run();

 private:
  void upload();
  void require_intact(bool donated_too) const;

  Backend& backend_;
  const RandomCase& program_;
  std::shared_ptr<const Executable> executable_;
  std::vector<bool> is_donated_;
  std::vector<Argument> arguments_;
};

// Starts threads of its own for each call.
cpu::ThreadPool threads(int size);

std::vector<std::byte> contents(const Buffer& buffer, int64_t offset = 0);

}  // namespace quickmatch::testing
