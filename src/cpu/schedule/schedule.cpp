#include "cpu/schedule/schedule.h"

#include <algorithm>
#include <map>
#include <tuple>

#include "cpu/schedule/packing.h"
#include "cpu/schedule/tile_nest.h"
#include "cpu/schedule/vectorize.h"
#include "support/rounding.h"

namespace quickmatch::cpu {
namespace {

constexpr double kBytesPerCycle = 4;
constexpr int64_t kCacheLine = 64;

double memory_cycles(const Nest& nest) {
  int64_t bytes = 0;
  for (const Access& access : nest.accesses) {
    if (access.array != kNone) bytes += nest.points(access.axes()) * size_of(access.dtype);
  }
  return static_cast<double>(bytes) / kBytesPerCycle;
}

bool is_cut(const Nest& nest, const Access& access) {
  for (int axis = 0; axis < nest.rank(); ++axis) {
    if (nest.axes[axis].tile != kNone && access.strides[axis] != 0) return true;
  }
  return false;
}

// A copy of part of an array, told apart from every other copy.
using PackKey = ShortVector<int64_t, 16>;

PackKey key_of(const Nest& copy) {
  PackKey key = {copy.accesses[0].array, copy.schedule.columns(), copy.vector_axis()};
  for (const Axis& axis : copy.axes) key.push_back(axis.extent);
  for (const Access& access : copy.accesses) {
    key.insert(key.end(), {static_cast<int64_t>(access.dtype), access.offset});
    key.insert(key.end(), access.strides.begin(), access.strides.end());
  }
  return key;
}

class Scheduler {
 public:
  Scheduler(Program& program, const Machine& machine)
      : program_(program),
        machine_(machine),
        frozen_left_(program.may_freeze ? machine.frozen_bytes : 0) {}

  void run() {
    std::vector<Step> steps = std::exchange(program_.steps, {});
    readers_.assign(program_.arrays.size(), 0);
    for (const Step& step : steps) {
      for_each_use(step, [&](ArrayId array, bool is_write) { readers_[array] += !is_write; });
    }
    body_.reserve(steps.size());
    program_.steps.reserve(2 * steps.size());
    for (Step& step : steps) {
      if (auto* kernel = std::get_if<Kernel>(&step)) schedule(*kernel);
      (program_.is_freezing(step) ? program_.steps : body_).push_back(std::move(step));
    }
    std::ranges::move(body_, std::back_inserter(program_.steps));
  }

 private:
  void schedule(Kernel& kernel) {
    llvm::SmallVector<llvm::SmallVector<PackRequest, 2>, 2> packs;
    for (Nest& nest : kernel.stages) {
      nest.coalesce();
      kernel.cycles += std::max(vectorize(nest, program_, machine_.target), memory_cycles(nest));
      bound_rows(nest, kernel);
      order_loops(nest);
      llvm::SmallVector<PackRequest, 2>& requests = packs.emplace_back(plan_packs(nest, program_));
      const size_t wanted = requests.size();
      llvm::erase_if(requests, [&](const PackRequest& request) {
        // Overlapping tiles start anywhere, and a pack's panels do not.
        return (kernel.overlap.grid_axis != kNone && is_cut(nest, nest.accesses[request.access])) ||
               pack_whole(nest, request);
      });
      if (requests.size() < wanted) nest.coalesce();
      if (wanted > 0) order_loops(nest);
    }
    choose_tiles(kernel, packs[0], machine_);
    plan_lookahead(kernel, program_);

    std::vector<Nest> stages = std::exchange(kernel.stages, {});
    kernel.stages.reserve(stages.size() + packs[0].size() + packs.size() / 2);
    for (size_t index = 0; index < stages.size(); ++index) {
      Nest& nest = stages[index];
      for (const PackRequest& request : packs[index]) {
        const ArrayId array = program_.add({.kind = Array::Kind::Scratch});
        order_loops(kernel.stages.emplace_back(
            pack(nest, request, program_, array, machine_.target, &kernel.tile)));
      }
      if (!packs[index].empty()) nest.coalesce();
      if (kernel.sequential_axes > 0) carry_sums(nest, kernel);
      choose_rows_inside(nest, kernel);
      kernel.stages.push_back(std::move(nest));
    }
    lay_out_scratch(kernel);
  }

  // Row axes that a shared grid does not cut must fit the table of a flattened Row loop.
  static void bound_rows(Nest& nest, const Kernel& kernel) {
    if (kernel.stages.size() == 1 || !nest.has_reduction()) return;
    while (true) {
      AxisSet whole = nest.axes_with(Loop::Row);
      if (std::popcount(whole) < 2) return;
      for (int axis = 0; axis < nest.rank(); ++axis) {
        if (nest.axes[axis].tile != kNone) whole &= ~only(axis);
      }
      if (nest.points(whole) <= kMostRowsInATile) return;
      nest.axes[std::countr_zero(nest.axes_with(Loop::Row))].loop = Loop::Plain;
    }
  }

  // Packs an argument once for all its uses: for good if it is never overwritten, and for this run
  // if many kernels read it, as the steps of a recurrence do.
  bool pack_whole(Nest& nest, const PackRequest& request) {
    constexpr int kManyReaders = 6;
    const Access& access = nest.accesses[request.access];
    const ArrayId source_id = access.array;
    const Array source = program_.arrays[source_id];
    if ((source.kind != Array::Kind::Argument && !source.is_constant()) ||
        request.along != Loop::Vector ||
        nest.points(access.axes()) * size_of(access.dtype) > source.bytes) {
      return false;
    }
    const bool freezes = source.is_constant() && source.bytes <= frozen_left_;
    const bool runs_first = program_.arrays[nest.output().array].kind == Array::Kind::Frozen;
    if (!freezes && (runs_first || readers_[source_id] < kManyReaders)) return false;

    const ArrayId array = program_.add(
        {.kind = freezes ? Array::Kind::Frozen : Array::Kind::Temporary, .index = source.index});
    Kernel kernel;
    Nest& copy = kernel.stages.emplace_back(pack(nest, request, program_, array, machine_.target));
    order_loops(copy);
    const auto [known, is_new] = whole_packs_.try_emplace(key_of(copy), array);
    nest.accesses[request.access].array = known->second;
    if (is_new) {
      kernel.cycles = 2 * memory_cycles(copy);
      choose_tiles(kernel, {}, machine_);
      (freezes ? program_.steps : body_).emplace_back(std::move(kernel));
      if (freezes) frozen_left_ -= program_.arrays[array].bytes;
    }
    return true;
  }

  // Each sum adds what earlier ranges left in scratch, and leaves its total there for the next.
  void carry_sums(Nest& nest, Kernel& kernel) {
    Access carry{.strides = Dims(nest.rank(), 0)};
    int64_t size = 1;
    for (int axis = nest.rank(); axis-- > 0;) {
      const Axis& own = nest.axes[axis];
      if (own.role == Role::Reduce) continue;
      carry.strides[axis] = size;
      size *= own.tile == kNone ? own.extent : kernel.tile[own.tile];
    }
    const std::vector<Expr> exprs = std::exchange(nest.exprs, {});
    std::vector<ExprId> renamed;
    const size_t final_stores = nest.stores.size();
    for (Expr expr : exprs) {
      for (ExprId& arg : expr.args) arg = arg == kNone ? kNone : renamed[arg];
      renamed.push_back(nest.add(expr));
      if (expr.kind != Expr::Kind::Reduce) continue;
      carry.dtype = expr.dtype;
      carry.array =
          program_.add({.kind = Array::Kind::Scratch, .bytes = size * size_of(expr.dtype)});
      kernel.zeroed.push_back(carry.array);
      renamed.back() = nest.apply(Op::Add, expr.dtype, renamed.back(), nest.load(carry));
      nest.store(carry, renamed.back());
      nest.stores.back().is_partial = true;
    }
    for (size_t index = 0; index < final_stores; ++index) {
      nest.stores[index].value = renamed[nest.stores[index].value];
    }
  }

  // A strip of rows meets every panel of the tile in turn, unless the panels are too many to stay
  // in cache, or the rows are so few that they stay there themselves.
  void choose_rows_inside(Nest& nest, const Kernel& kernel) const {
    const int column = nest.vector_axis();
    if (!nest.maps_lanes()) return;
    const Product product = find_product(nest, column);
    if (product.rows == 0 || product.broadcast == kNone) return;
    const Access& panel = nest.accesses[product.panel];
    int64_t bytes = size_of(panel.dtype);
    for (int axis = column; axis < nest.rank(); ++axis) {
      const Axis& own = nest.axes[axis];
      bytes *= own.tile == kNone ? own.extent : kernel.tile[own.tile];
    }
    nest.schedule.rows_inside =
        bytes > machine_.target.l2_bytes / 2 ||
        (nest.points(product.rows) <= kFewRows && bytes > machine_.target.l1_bytes);
  }

  void lay_out_scratch(Kernel& kernel) {
    llvm::SmallVector<ArrayId, 8> arrays;
    bool is_first = true;
    for (const Nest& nest : kernel.stages) {
      const bool is_pack = nest.output().array >= std::ssize(readers_);
      for (const Access& access : nest.accesses) {
        if (access.array == kNone || program_.arrays[access.array].kind != Array::Kind::Scratch)
          continue;
        const bool is_new = !llvm::is_contained(arrays, access.array);
        if (is_new) arrays.push_back(access.array);
        if (access.array >= std::ssize(readers_)) continue;  // a pack or a carry, sized already
        Window window = nest.window(access);
        for (int axis = 0; axis < nest.rank(); ++axis) {
          const int grid_axis = nest.axes[axis].tile;
          if (grid_axis == kNone) continue;
          window.shape[axis] = kernel.tile[grid_axis];
          if (is_first && grid_axis == kernel.overlap.grid_axis) {
            window.shape[axis] =
                kernel.overlap.scale * (window.shape[axis] - 1) + kernel.overlap.after + 1;
          }
        }
        int64_t& bytes = program_.arrays[access.array].bytes;
        bytes = std::max(is_new ? 0 : bytes, (window.highest() + 1) * size_of(access.dtype));
      }
      is_first &= is_pack;
    }
    for (const ArrayId id : arrays) {
      program_.arrays[id].offset = kernel.scratch_bytes;
      kernel.scratch_bytes += round_up(program_.arrays[id].bytes, kCacheLine);
    }
  }

  Program& program_;
  const Machine& machine_;
  int64_t frozen_left_;
  std::vector<int> readers_;
  std::vector<Step> body_;
  std::map<PackKey, ArrayId> whole_packs_;
};

}  // namespace

void schedule(Program& program, const Machine& machine) { Scheduler(program, machine).run(); }

}  // namespace quickmatch::cpu
