#include "cpu/schedule/streaming.h"

#include <algorithm>
#include <bit>

#include "cpu/ir/matmul.h"
#include "support/rounding.h"

namespace quickmatch::cpu {
namespace {

// The height of equal strips that cover the rows.
int even_strip(int64_t rows, int64_t most) {
  return static_cast<int>(divide_up(rows, divide_up(rows, most)));
}

bool splits_rows(const Nest& nest, const StreamedMatmul& matmul, const Machine& machine) {
  const Access& stream = nest.accesses[matmul.operand];
  const AxisSet tiled = nest.tiled_axes();
  return (matmul.rows & tiled) != 0 &&
         machine.splits_streams(nest.points(stream.axes() & tiled), nest.points(matmul.rows),
                                nest.points(stream.axes() & ~tiled) * size_of(stream.dtype));
}

}  // namespace

bool schedule_streaming(Nest& nest, const Program& program, const Machine& machine) {
  const Target& target = machine.target;
  const Tuning::Streaming& tuning = target.tuning.streaming;
  const Tuning::RegisterTile& tile = target.tuning.register_tile;
  const std::optional<StreamedMatmul> matmul = match_streamed_matmul(nest, tuning.max_rows);
  Schedule& schedule = nest.schedule;
  if (!matmul || schedule.lanes == 1 || nest.axes_with(Role::Serial) != 0) return false;
  const Access& operand = nest.accesses[matmul->operand];
  // Weights that are transformed once, as Winograd's are, can be packed at no further cost.
  if (program.arrays[operand.array].kind == Array::Kind::Prepacked) return false;
  const int along = unit_axis(operand);
  if (along == kNone || nest.axes[along].extent < int64_t{tile.vectors} * schedule.lanes)
    return false;
  const std::vector<AxisSet> varies = nest.variation();
  const bool is_sum = nest.axes[along].role == Role::Reduce;
  const std::vector<bool> inside = nest.inside_reduction();
  for (size_t id = 0; id < nest.exprs.size(); ++id) {
    const Expr& expr = nest.exprs[id];
    if (!expr.is_load() || !inside[id]) continue;
    const int64_t stride = nest.accesses[expr.value].strides[along];
    if ((stride != 0 && stride != 1) ||
        (expr.is_indirect() && (varies[expr.args[0]] & only(along))))
      return false;
  }
  if (!is_sum && nest.output().strides[along] != 1) return false;

  const bool keeps_tile = matmul->rows == 0 && nest.vector_axis() == along;
  if (!keeps_tile) {
    for (Axis& axis : nest.axes) axis.loop = Loop::Plain;
    nest.axes[along].loop = Loop::Vector;
    const int64_t accumulators = share_of(target.vector_registers, tile.light_share);
    const int64_t most =
        is_sum ? tile.dot_rows : std::min<int64_t>(accumulators / tile.vectors, tile.max_rows);
    // A thread that has a single row takes several of its sums at a time instead.
    const bool is_split = splits_rows(nest, *matmul, machine);
    const AxisSet strip = !is_split ? matmul->rows
                          : is_sum ? nest.axes_with(Role::Map) & ~nest.tiled_axes() & operand.axes()
                                   : 0;
    const int rows = is_split && is_sum ? tile.dot_rows : even_strip(nest.points(strip), most);
    const int64_t vectors =
        std::min<int64_t>({accumulators / rows, is_sum ? tile.vectors : tile.wide_vectors,
                           nest.axes[along].extent / schedule.lanes});
    schedule = {.lanes = schedule.lanes,
                .vectors = static_cast<int>(std::bit_floor<uint64_t>(vectors))};
    nest.set_rows(strip, rows);
  }
  const bool is_dense = operand.strides.back() == nest.axes[along].extent;
  schedule.stream_distance = static_cast<int16_t>(is_sum     ? tuning.sequential_bytes
                                                  : is_dense ? tuning.range_bytes
                                                             : tuning.strided_bytes);
  return true;
}

}  // namespace quickmatch::cpu
