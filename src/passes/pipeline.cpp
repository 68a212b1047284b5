#include "passes/pipeline.h"

#include <atomic>

#include "ir/verifier.h"
#include "passes/accumulate_slices.h"
#include "passes/common_subexpressions.h"
#include "passes/dead_code.h"
#include "passes/narrow_to_demand.h"
#include "passes/simplify.h"
#include "passes/stack_summed_products.h"
#include "support/errors.h"

namespace quickmatch {
namespace {

#ifdef NDEBUG
std::atomic<bool> verifies = false;
#else
std::atomic<bool> verifies = true;
#endif

}  // namespace

Graph optimize(Graph graph) {
  // First, since it gives equal values one spelling, which is what the next pass looks for.
  run_pass("simplify", simplify, graph);
  run_pass("merge_common_subexpressions", merge_common_subexpressions, graph);
  // After those two, since they leave behind whatever they bypass.
  run_pass("remove_dead_code", remove_dead_code, graph);
  // These count the uses of a product, so they need the dead ones gone.
  run_pass("narrow_to_demand", narrow_to_demand, graph);
  run_pass("stack_summed_products", stack_summed_products, graph);
  run_pass("accumulate_slices", accumulate_slices, graph);
  return graph;
}

void run_pass(std::string_view name, const std::function<Graph(Graph)>& pass, Graph& graph) {
  graph = pass(std::move(graph));
  if (!verifies.load(std::memory_order_relaxed)) return;
  try {
    verify(graph);
  } catch (const Error& error) {
    throw InternalError(join_text("the pass ", name, " broke the graph: ", error.what()));
  }
}

void set_pass_verification(bool on) { verifies = on; }

}  // namespace quickmatch
