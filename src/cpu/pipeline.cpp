#include "cpu/pipeline.h"

#include "cpu/decompose/decompose.h"
#include "cpu/fusion/form_nests.h"
#include "cpu/fusion/merge_nests.h"
#include "cpu/fusion/overlap_nests.h"
#include "cpu/fusion/stage_nests.h"
#include "cpu/memory/plan_memory.h"
#include "cpu/memory/prepack_weights.h"
#include "cpu/memory/undo_log.h"
#include "cpu/schedule/schedule.h"
#include "cpu/schedule/waves.h"
#include "passes/pipeline.h"

namespace quickmatch::cpu {

Program plan(Graph graph, const Machine& machine, const ArgumentBounds& bounds,
             FirstWithRoom room) {
  // Contractions are simplified while they are whole, and then become plain reductions.
  graph = decompose(optimize(std::move(graph)), machine, bounds);

  // Fusion, from the tightest to the loosest: in one expression, in one loop, in one tile.
  Program program = form_nests(graph, bounds, room);
  merge_nests(program);
  prepack_weights(program, machine);  // before staging could fuse that work into a matmul's tiles
  overlap_nests(program, machine);
  stage_nests(program, machine);
  add_undo_log(program);  // once no step moves any more

  // Scheduling adds arrays for packed operands, so memory is planned last.
  schedule(program, machine);
  update_in_place(program);
  form_waves(program, machine);  // once it is known which arrays share memory
  plan_memory(program);
  return program;
}

}  // namespace quickmatch::cpu
