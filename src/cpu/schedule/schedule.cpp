#include "cpu/schedule/schedule.h"

#include <llvm/ADT/STLExtras.h>
#include <llvm/ADT/SmallVector.h>

#include <algorithm>

#include "cpu/schedule/cost_model.h"
#include "cpu/schedule/dot_schedule.h"
#include "cpu/schedule/loop_order.h"
#include "cpu/schedule/packing.h"
#include "cpu/schedule/partial_sums.h"
#include "cpu/schedule/prefetch.h"
#include "cpu/schedule/scratch.h"
#include "cpu/schedule/shared_packs.h"
#include "cpu/schedule/sliding_window.h"
#include "cpu/schedule/streaming.h"
#include "cpu/schedule/tile_nest.h"
#include "cpu/schedule/tile_stages.h"
#include "cpu/schedule/vectorize.h"

namespace quickmatch::cpu {
namespace {

class Scheduler {
 public:
  Scheduler(Program& program, const Machine& machine)
      : program_(program),
        machine_(machine),
        tuning_(machine.tuning()),
        first_new_array_(static_cast<ArrayId>(program.arrays.size())),
        shared_packs_(program, machine) {}

  void run() {
    std::vector<Step> steps = std::exchange(program_.steps, {});
    program_.steps.reserve(2 * steps.size());
    body_.reserve(steps.size());
    for (Step& step : steps) {
      if (auto* kernel = std::get_if<Kernel>(&step)) schedule(*kernel);
      for (Step& copy : std::exchange(copies_, {})) append(std::move(copy));
      append(std::move(step));
    }
    std::ranges::move(body_, std::back_inserter(program_.steps));
  }

 private:
  void append(Step step) {
    (program_.is_prepack_step(step) ? program_.steps : body_).push_back(std::move(step));
  }

  void schedule(Kernel& kernel) {
    // The register tiles come first, since tile sizes must be multiples of them.
    llvm::SmallVector<PackRequests, 2> packs;
    for (Nest& nest : kernel.stages) packs.push_back(schedule_inner_loops(nest, kernel));

    if (kernel.stages.size() == 1) {
      tile_nest(kernel, packs[0], machine_);
    } else if (kernel.tile.empty()) {
      tile_stages(kernel, machine_);
    }
    plan_prefetch(kernel, program_, tuning_);

    // Packs and partial sums hold one tile each, so they need the tile sizes.
    std::vector<Nest> stages = std::exchange(kernel.stages, {});
    kernel.stages.reserve(stages.size() + packs[0].size() + packs.size() / 2);
    for (size_t index = 0; index < stages.size(); ++index) {
      Nest& nest = stages[index];
      for (const PackRequest& request : packs[index]) {
        const ArrayId array = program_.add({.kind = Array::Kind::Scratch});
        Nest copy = pack(nest, request, program_, array, machine_.target, &kernel);
        order_loops(kernel.stages.emplace_back(std::move(copy)), tuning_);
      }
      if (!packs[index].empty()) {
        nest.prune();
        nest.coalesce();
        if (packs[index][0].along == Loop::Vector) reroll(nest);
      }
      if (kernel.sequential_axes > 0) carry_partial_sums(nest, kernel, program_);
      order_strips_and_panels(nest, kernel, machine_.target);
      kernel.stages.push_back(std::move(nest));
    }
    lay_out_scratch(kernel, program_, first_new_array_);
  }

  // Returns the operands that are left to be packed tile by tile.
  PackRequests schedule_inner_loops(Nest& nest, Kernel& kernel) {
    nest.coalesce();
    const std::optional<double> dot_cycles = schedule_dot(nest, kernel, program_, machine_.target);
    const double cycles = dot_cycles ? *dot_cycles : vectorize(nest, program_, machine_.target);
    kernel.cycles += std::max(cycles, memory_cycles(nest, tuning_));
    const bool streams = !dot_cycles && schedule_streaming(nest, program_, machine_);
    if (kernel.stages.size() > 1) limit_rows(nest);
    order_loops(nest, tuning_);
    if (streams) return {};
    if (dot_cycles) {
      PackRequests requests = plan_dot_packs(
          nest, program_, tuning_,
          [&](const PackRequest& request) { return shared_packs_.share(nest, request, copies_); });
      order_loops(nest, tuning_);
      return requests;
    }
    slide_window(nest, machine_.target);
    PackRequests requests = plan_packs(nest, program_, tuning_);
    const size_t wanted = requests.size();
    llvm::erase_if(requests, [&](const PackRequest& request) {
      // Tiles with a halo start anywhere, and a pack's panels do not.
      const bool is_unaligned = kernel.halo.grid_axis != kNone &&
                                (nest.accesses[request.access].axes() & nest.tiled_axes()) != 0;
      return is_unaligned || shared_packs_.share(nest, request, copies_);
    });
    if (requests.size() < wanted) nest.coalesce();
    if (wanted > 0) order_loops(nest, tuning_);
    return requests;
  }

  Program& program_;
  const Machine& machine_;
  const Tuning& tuning_;
  const ArrayId first_new_array_;
  SharedPacks shared_packs_;
  std::vector<Step> copies_;  // the shared packs that the current kernel has added
  std::vector<Step> body_;    // the steps that are not prepacking
};

}  // namespace

void schedule(Program& program, const Machine& machine) { Scheduler(program, machine).run(); }

}  // namespace quickmatch::cpu
