// A program is what the CPU compiler works on, and in the end its plan for a graph: arrays, and a
// flat list of steps that read and write them.
#pragma once

#include <iosfwd>
#include <memory>
#include <optional>
#include <variant>
#include <vector>

#include "cpu/ir/matmul.h"
#include "cpu/ir/nest.h"
#include "ir/graph.h"

namespace quickmatch::cpu {

struct Array {
  enum class Kind : uint8_t {
    Temporary,   // at `offset` in the arena
    Argument,    // argument `index`
    Scalars,     // the run's scalars
    Output,      // a new buffer
    HostResult,  // memory that a host call returns
    Prepacked,   // derived from constant arguments alone, and cached with argument `index`
    Scratch,     // at `offset` in each thread's own memory, holding one tile's part at a time
  };
  Kind kind = Kind::Temporary;
  int64_t bytes = 0;
  int32_t index = kNone;
  bool is_donated = false;
  bool is_output = false;
  bool is_undoable = false;  // an edit of a donated argument, which can be undone
  bool has_room = false;     // an argument whose Update writes only where no other buffer looks
  bool has_nibbles = false;  // an argument of bytes whose values all fit in four bits
  // A Prepacked array that holds all of its argument, which can therefore give up its own memory.
  bool replaces_source = false;
  int64_t offset = 0;
  ArrayId lives_in = kNone;  // the array whose memory this one takes over

  // Whether it is likely to hold the same bytes in the next run, as a weight does in inference.
  bool is_constant() const {
    return kind == Kind::Prepacked || (kind == Kind::Argument && !is_donated && !has_room);
  }
};

// Software prefetch of weights that a kernel's tiles read front to back. While a tile computes, it
// prefetches at an even pace some of the weights that later tiles will need.
struct Prefetch {
  ArrayId array = kNone;
  int64_t first_byte = 0;  // where the first tile starts prefetching
  int64_t bytes_per_tile = 0;
  int64_t bytes_per_step = 0;  // of the innermost loop
};

// What a sliding window reads beyond its tile. For the range [begin, end) of one axis of the grid,
// a kernel's first nest runs over the points from scale * begin - before to scale * (end - 1) +
// after, or as many of those as it has.
struct Halo {
  int8_t grid_axis = kNone;
  int64_t scale = 1;
  int64_t before = 0;
  int64_t after = 0;
};

// Nests that run tile by tile: every stage on one tile, then every stage on the next. The tiles of
// the grid are shared out among threads. A stage whose own ranges are those of the last tile is not
// run again, which is how a packed operand serves many tiles.
struct Kernel {
  std::vector<Nest> stages;
  Dims extents;  // of the grid
  Dims tile;     // the size of a tile along each of its axes
  // This many of the grid's last axes split a reduction, so one thread takes their ranges in order.
  int sequential_axes = 0;
  // Scratch that is zeroed before the first such range: partial sums, or an image's padding.
  ShortVector<ArrayId, 2> zeroed;
  Halo halo;

  Prefetch prefetch;
  int64_t scratch_bytes = 0;
  double cycles = 0;  // an estimate, for one thread

  // See schedule/waves.h. The kernel's shares of tasks go to the threads from `first_thread` on.
  bool joins_previous = false;
  int first_thread = 0;

  // See memory/undo_log.h. The nth Undo step takes back the nth UndoableEdit.
  enum class Kind : uint8_t { Plain, UndoableEdit, Undo };
  Kind kind = Kind::Plain;

  int64_t tasks() const;
  // How many points of a stage's axis one tile has at most.
  int64_t tile_extent(const Axis& axis) const {
    return axis.tile == kNone ? axis.extent : tile[axis.tile] * axis.tile_scale;
  }

  // The array whose elements the kernel only copies to the same places of another, or kNone.
  ArrayId copied_array() const {
    const Nest& nest = stages[0];
    const bool is_copy = stages.size() == 1 && nest.exprs.size() == 1 &&
                         nest.accesses.size() == 2 && nest.exprs[0].kind == Expr::Kind::Load &&
                         !nest.overwrites && nest.accesses[0].same_place(nest.accesses[1]);
    return is_copy ? nest.accesses[nest.exprs[0].value].array : kNone;
  }
};

struct Slice {
  ArrayId array = kNone;
  int64_t byte_offset = 0;
};

// The operands of Op::Sort.
struct RowSort {
  Type keys;
  int64_t count = 0;
  SortOrder order = SortOrder::Stable;
};

// An Op::Scan along the middle dimension of [rows, length, columns], with few columns.
struct RowScan {
  int64_t rows = 0;
  int64_t length = 0;
  int64_t columns = 1;
  DType dtype = DType::F32;  // or f64 or i64
  Combiner combiner = Combiner::Add;
  bool is_widened = false;  // f32 terms are combined in f64
};

// Library code of our own, with one operand and one result.
using Routine = std::variant<RowSort, RowScan>;

// A host call, a routine or, with neither, the check of its one operand.
struct HostStep {
  std::shared_ptr<const HostCall> call;
  std::optional<Routine> routine;
  std::vector<Slice> operands;
  std::vector<ArrayId> results;
  int32_t origin = -1;
};

using Step = std::variant<Kernel, HostStep>;

struct Program {
  std::vector<Array> arrays;
  std::vector<Step> steps;
  std::vector<ArrayId> outputs;
  bool may_prepack = true;  // or else its weights are too large to be held twice
  int64_t arena_bytes = 0;
  size_t commit_point = 0;  // steps from here on may overwrite donated arguments, and cannot fail

  ArrayId add(const Array& array) {
    arrays.push_back(array);
    return static_cast<ArrayId>(arrays.size()) - 1;
  }
  // Such steps come first, and run only when their result is not already cached.
  bool is_prepack_step(const Step& step) const {
    const auto* kernel = std::get_if<Kernel>(&step);
    return kernel != nullptr && !kernel->stages.empty() &&
           arrays[kernel->stages.back().output().array].kind == Array::Kind::Prepacked;
  }
  size_t after_last_host_step() const {
    size_t position = steps.size();
    while (position > 0 && std::holds_alternative<Kernel>(steps[position - 1])) --position;
    return position;
  }
  void drop_empty_kernels() {
    std::erase_if(steps, [](const Step& step) {
      const auto* kernel = std::get_if<Kernel>(&step);
      return kernel != nullptr && kernel->stages.empty();
    });
  }
};

inline Kernel::Kind kind_of(const Step& step) {
  const auto* kernel = std::get_if<Kernel>(&step);
  return kernel == nullptr ? Kernel::Kind::Plain : kernel->kind;
}

// Calls visit(array, is_write) for each use.
template <typename Visit>
void for_each_use(const Nest& nest, Visit visit) {
  for (const Access& access : nest.accesses) {
    if (access.array != kNone) visit(access.array, access.is_write);
  }
}

template <typename Visit>
void for_each_use(const Step& step, Visit visit) {
  if (const auto* kernel = std::get_if<Kernel>(&step)) {
    for (const Nest& nest : kernel->stages) for_each_use(nest, visit);
    return;
  }
  const auto& host = std::get<HostStep>(step);
  for (const Slice& operand : host.operands) visit(operand.array, false);
  for (const ArrayId result : host.results) visit(result, true);
}

std::ostream& operator<<(std::ostream& out, const Nest& nest);
std::ostream& operator<<(std::ostream& out, const Step& step);
std::ostream& operator<<(std::ostream& out, const Program& program);

}  // namespace quickmatch::cpu
