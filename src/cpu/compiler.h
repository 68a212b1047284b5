// From a graph to an executable, with only those dot instructions that have proved themselves.
#pragma once

#include <mutex>
#include <set>

#include "cpu/ir/argument_bounds.h"
#include "cpu/ir/program.h"
#include "cpu/jit/jit.h"
#include "cpu/runtime/buffer.h"

namespace quickmatch::cpu {

using Warn = std::function<void(const std::string&)>;

// Before a dot instruction's first use, a small matmul runs both with it and with its portable
// expansion. If they differ, the instruction is dropped with a warning. Safe on any thread.
class Compiler {
 public:
  Compiler(PoolRef pool, Target target, Warn warn);

  std::shared_ptr<const Executable> compile(Graph graph, const ArgumentBounds& bounds = {},
                                            FirstWithRoom room = {});

  const PoolRef& pool() const { return pool_; }

 private:
  Program plan_for(Graph graph, const ArgumentBounds& bounds, Target target,
                   FirstWithRoom room = {}) const;
  Target current_target();
  bool may_meet_unchecked_dots(const Graph& graph);
  bool check_dots(const Program& program);
  std::string run_sample(const Dot& dot);

  PoolRef pool_;
  Warn warn_;
  Jit jit_;
  std::mutex mutex_;
  Target target_;
  std::set<const DotInstruction*> checked_;
};

}  // namespace quickmatch::cpu
