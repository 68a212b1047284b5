#include "cpu/compile_time.h"

#include <unordered_set>

#include "backend/backend.h"
#include "cpu/codegen/frame.h"

namespace quickmatch::cpu {
namespace {

// All in cycles. Rough figures will do: a run's cost is set against thousands of times as much.
constexpr double kCompilePerAddition = 2e5;  // that a kernel's code holds, by OpInfo::cost
constexpr double kTolerableWait = 3e9;
constexpr double kDispatchPerNode = 5e3;
constexpr double kUnfusedSlowdown = 2;
constexpr double kFewRuns = 8;

double compile_cycles(const Nest& nest) {
  double additions = 0;
  for (const Expr& expr : nest.exprs) {
    if (expr.kind == Expr::Kind::Apply) additions += info(expr.op).cost;
  }
  return kCompilePerAddition * additions;
}

}  // namespace

void decline_if_slow_to_compile(const Program& program, NodeId nodes) {
  // Most nests repeat, or are small. Only long expressions make a graph's code grow with its size.
  constexpr size_t kLongExpression = 64;
  double compiling = 0;
  double running = kDispatchPerNode * nodes;
  std::unordered_set<std::string> seen;
  for (const Step& step : program.steps) {
    const auto* kernel = std::get_if<Kernel>(&step);
    if (kernel == nullptr) continue;
    running += kUnfusedSlowdown * kernel->cycles;
    for (const Nest& nest : kernel->stages) {
      if (nest.exprs.size() >= kLongExpression && seen.insert(code_key(nest)).second)
        compiling += compile_cycles(nest);
    }
  }
  if (compiling > kTolerableWait && compiling > kFewRuns * running)
    throw SlowToCompile(static_cast<int64_t>(compiling / running));
}

}  // namespace quickmatch::cpu
