// The loop nest, the one form that all generated code takes: axes, a scalar expression graph,
// reductions and stores. A softmax pass, an optimizer update and a convolution are all nests.
#pragma once

#include <array>
#include <vector>

#include "cpu/target/dot_instructions.h"
#include "ir/op.h"
#include "ir/window.h"

namespace quickmatch::cpu {

using ArrayId = int32_t;
using ExprId = int32_t;
using AxisSet = uint64_t;  // a bit for each axis; 64 axes of two or more points cannot exist
inline constexpr int32_t kNone = -1;

constexpr AxisSet only(int axis) { return AxisSet{1} << axis; }

// A flattened Row loop keeps a table with an entry for each row of a tile, on the stack.
inline constexpr int64_t kMaxTileRows = 1024;

// No register tile of a dot instruction is wider: four vectors of 16 lanes.
inline constexpr int64_t kMaxTileColumns = 64;

// An indirect load from a table of at most this many entries can be a permutation of registers.
inline constexpr int kMaxTableSize = 16;

enum class Role : uint8_t {
  Map,     // its points are independent
  Serial,  // its points run in order, because they may touch the same memory
  Reduce,  // the Reduce expressions run over it
};

enum class Loop : uint8_t {
  Plain,
  Row,     // the Row axes are flattened into one loop, which is unrolled
  Vector,  // one axis runs along the lanes
  // The rest are for narrow operands. They are the innermost axes, in this order, and never tiled.
  Block,     // a reduced axis at which a partial sum starts, which is then widened or scaled
  Unrolled,  // its few points are emitted one by one, so each can pick its own field of a word
  Word,      // the terms in one word of a dot instruction
};

constexpr bool is_unrolled(Loop loop) { return loop >= Loop::Unrolled; }

struct Axis {
  int64_t extent = 1;
  Role role = Role::Map;
  Loop loop = Loop::Plain;
  int8_t tile = kNone;     // the axis of the kernel's grid that splits this one into ranges
  int16_t tile_scale = 1;  // how many of its points one point of that grid axis stands for

  bool operator==(const Axis&) const = default;
};

// An affine position, in elements. With no array, the position is itself the value: an iota.
struct Access {
  ArrayId array = kNone;
  DType dtype = DType::F32;
  bool is_write = false;
  // A packed operand is split into panels of `panel_width` points along this axis. Its stride there
  // leads from panel to panel, and within a panel the points are adjacent.
  int8_t panel_axis = kNone;
  int16_t panel_width = 0;
  // Above one, the array is made of 32-bit words with this many elements each, which may be
  // narrower than `dtype`. Each lane then takes a whole word, and the unrolled axes pick its
  // fields.
  int8_t fields = 1;
  // For an indirect load from a table that fits in registers, the number of its entries.
  int8_t table_size = 0;
  // It is contiguous along the Row loop, so square blocks are loaded and transposed in registers.
  bool is_transposed = false;
  int64_t offset = 0;
  Dims strides;

  int bits() const {
    return fields > 1 ? kWordBits / fields : 8 * static_cast<int>(size_of(dtype));
  }
  // A distance in elements, as a distance between addresses. An iota's addresses are its positions.
  int64_t bytes(int64_t elements) const {
    return array == kNone ? elements : elements * bits() / 8;
  }

  AxisSet axes() const {
    AxisSet set = 0;
    for (size_t axis = strides.size(); axis-- > 0;) set = set << 1 | AxisSet{strides[axis] != 0};
    return set;
  }
  bool same_place(const Access& other) const {
    return offset == other.offset && strides == other.strides && panel_axis == other.panel_axis &&
           fields == other.fields;
  }
};

struct Expr {
  enum class Kind : uint8_t {
    Constant,  // `value` as in the IR
    Index,     // the position of access `value`
    Load,      // from access `value`; if args[0] is set, indirectly: that many elements further on
    Reload,    // a Load from memory that this nest writes, so it is never hoisted
    Apply,     // the pointwise `op` on args
    Reduce,    // args[0], combined by `op` over all Reduce axes, starting from the constant `value`
  };
  Kind kind = Kind::Constant;
  Op op = Op::Constant;
  DType dtype = DType::F32;
  std::array<ExprId, 3> args = {kNone, kNone, kNone};
  int64_t value = 0;

  bool is_load() const { return kind == Kind::Load || kind == Kind::Reload; }
  bool is_indirect() const { return is_load() && args[0] != kNone; }
  bool has_access() const { return is_load() || kind == Kind::Index; }
  bool operator==(const Expr&) const = default;
};

// Runs once for each point of the axes that are not reduced, after all of that point's loads.
struct Store {
  int32_t access = kNone;
  ExprId value = kNone;
  ExprId indirect = kNone;  // as for Load
  // Where a reduction is split into ranges, these stores run instead of the others in all but the
  // last range.
  bool is_partial = false;
};

// The register tile. With Axis::loop and the order of the axes, this is the whole schedule. Once
// scheduled, the axes stand in loop order: Plain, Row, a mapped Vector axis, then the reduced ones.
struct Schedule {
  int lanes = 1;
  int vectors = 1;             // the Vector loop takes this many vectors at a time
  int rows = 1;                // and the Row loop this many points
  bool rows_inside = false;    // the Row loop runs inside the Vector loop instead of around it
  int16_t panels_per_run = 1;  // if so, each strip of a matmul still takes this many in turn
  // A strip, the rows of one register tile, takes a row from each part of the range and not
  // neighbouring rows, so that memory sees a few long streams.
  bool interleaves_rows = false;

  // For a sliding window: the extent of the innermost loop, and how many of its steps lead to the
  // next row's input. All strips are then whole.
  int8_t taps = 0;
  int8_t taps_per_row = 0;

  // A reduction prefetches as Kernel::prefetch says, and a copy the lines that it will read next.
  bool prefetches = false;
  // Where an operand streams from memory for a few rows, how many bytes ahead it is prefetched.
  int16_t stream_distance = 0;
  Dot dot;                    // the instruction that sums the Word axis, if there is one
  int8_t words_per_step = 1;  // that it takes from the innermost loop

  int columns() const { return lanes * vectors; }
  bool uses_matrix_unit() const { return dot && dot->form == DotInstruction::Form::MatrixUnit; }
};

struct Nest {
  ShortVector<Axis, 6> axes;
  std::vector<Access> accesses;
  std::vector<Expr> exprs;  // arguments come before their users
  ShortVector<Store, 2> stores;
  Schedule schedule;
  int32_t origin = -1;                     // as Node::origin
  ShortVector<int32_t, 2> merged_origins;  // of the other nests that became part of this one
  bool overwrites = false;                 // it must follow the earlier writers of its array
  bool is_unfusable = false;               // it shares neither loops nor tiles with its producers

  int rank() const { return static_cast<int>(axes.size()); }
  AxisSet axes_with(Role role) const;
  AxisSet axes_with(Loop loop) const;
  AxisSet unrolled_axes() const { return axes_with(Loop::Unrolled) | axes_with(Loop::Word); }
  AxisSet tiled_axes() const;
  int axis_tiled_by(int grid_axis) const;  // or kNone
  int vector_axis() const;                 // or kNone
  bool maps_lanes() const { return (axes_with(Loop::Vector) & axes_with(Role::Map)) != 0; }
  int64_t points(AxisSet set = ~AxisSet{0}) const;
  bool has_reduction() const;
  // How many times the nest touches each element of the access.
  int64_t reuse(const Access& access) const { return points(~access.axes()); }
  Window window(const Access& access) const;
  const Access& output() const { return accesses[stores.front().access]; }

  // These return an equal entry if there is one already.
  int32_t add(const Access& access);
  ExprId add(const Expr& expr);
  ExprId constant(DType dtype, int64_t bits);
  ExprId load(const Access& access, ExprId indirect = kNone);
  ExprId apply(Op op, DType dtype, ExprId a, ExprId b = kNone, ExprId c = kNone);
  void store(Access access, ExprId value, ExprId indirect = kNone);

  // For each expression, the axes along which it varies.
  std::vector<AxisSet> variation() const;
  // The axes along which a load moves, by its strides or by its indirect offset.
  AxisSet axes_of(int32_t access) const;
  bool is_indirect(int32_t access) const;
  // For each expression, whether it is computed inside the reduction's loops.
  std::vector<bool> inside_reduction() const;

  // For each expression, whether `root` is computed from it, or is it.
  std::vector<bool> inputs_of(ExprId root) const;

  // Makes these axes the Row loop, of which a register tile takes `count` points.
  void set_rows(AxisSet rows, int count);
  void split(int axis, int64_t factor);  // as Window::split
  void reorder(Span<int> order);         // axes that are left out must have one point
  // Drops unit axes and merges those that can be. Once the tile sizes are final, `into_tiled` lets
  // a tiled reduced axis take in those that continue it.
  void coalesce(bool into_tiled = false);
  void prune();  // drops what no store needs
};

// Whether lanes this many elements apart are loaded as whole vectors, and then shuffled.
constexpr bool is_shuffled_stride(int64_t stride) {
  return stride == -1 || (stride >= 2 && stride <= 4);
}

// The axis along which the access is contiguous, or kNone.
int unit_axis(const Access& access);

}  // namespace quickmatch::cpu
