#include "cpu/schedule/vectorize.h"

#include <algorithm>
#include <bit>

#include "cpu/schedule/cost_model.h"
#include "cpu/schedule/transpose_loads.h"
#include "support/rounding.h"

namespace quickmatch::cpu {
namespace {

int lanes_for(const Nest& nest, const Target& target) {
  const bool has_doubles = std::ranges::any_of(nest.exprs, [&](const Expr& expr) {
    return expr.dtype == DType::F64 && expr.is_load() && nest.accesses[expr.value].axes() != 0;
  });
  const bool is_wide = has_doubles || size_of(nest.output().dtype) == size_of(DType::F64);
  return target.vector_bytes / static_cast<int>(size_of(is_wide ? DType::F64 : DType::F32));
}

void unroll_pointwise(Nest& nest, double arithmetic, const Tuning& tuning) {
  const Tuning::Pointwise& pointwise = tuning.pointwise;
  const bool is_chain =
      arithmetic >= pointwise.min_chain_cost && arithmetic <= pointwise.max_chain_cost &&
      nest.axes[nest.vector_axis()].extent >= pointwise.chain_vectors * nest.schedule.lanes;
  nest.schedule.vectors = is_chain ? pointwise.chain_vectors : pointwise.vectors;
  transpose_loads(nest, tuning);
  if (nest.schedule.rows > 1) nest.schedule.vectors = tuning.transpose.vectors;
}

// Each lane is a result. The tile's width depends on the columns alone, so that packed weights
// serve every number of rows.
void tile_outer_product(Nest& nest, int accumulators, const Tuning::RegisterTile& tile) {
  const int column = nest.vector_axis();
  const int64_t needed = divide_up(nest.axes[column].extent, nest.schedule.lanes);
  const Matmul matmul = match_matmul(nest, column);
  const AxisSet rows = matmul.rows;
  // The columns of a batched matmul are often a sequence, and each width would need new code.
  const bool is_batched = nest.axes_with(Role::Map) != (rows | only(column));
  int vectors = tile.vectors;
  if (rows == 0 || (is_batched && accumulators >= tile.wide_accumulators)) {
    vectors = tile.wide_vectors;
  } else if (accumulators >= tile.wide_accumulators) {
    vectors = std::ranges::min(
        {tile.wide_vectors, tile.wide_vectors + 1, tile.wide_vectors - 1}, {}, [&](int width) {
          // The last tile is computed whole or by half.
          const int64_t rest = needed % width;
          const int64_t half = divide_up(width, 2);
          const int64_t wasted = rest == 0 ? 0 : (rest <= half ? half : width) - rest;
          return static_cast<double>(needed + wasted) *
                 (width == tile.wide_vectors ? 1 : tile.odd_width_cost);
        });
  } else if (accumulators >= tile.odd_accumulators && needed % tile.vectors != 0 &&
             needed % tile.odd_vectors == 0 && needed < tile.odd_vectors_below) {
    vectors = tile.odd_vectors;
  }
  if (!is_batched || needed <= tile.vectors)
    vectors = static_cast<int>(std::min<int64_t>(vectors, needed));
  vectors = std::min(vectors, accumulators);
  nest.schedule.vectors = vectors;
  nest.set_rows(rows, std::clamp(accumulators / vectors, 1, tile.max_rows));
}

// The lanes run along the sum. Several results are computed at once if they share a load, and the
// larger the shared operand, the better.
void tile_inner_product(Nest& nest, int accumulators, const Tuning::RegisterTile& tile) {
  const int reduced = nest.vector_axis();
  int best = kNone;
  int64_t max_shared = 0;
  for (int32_t index = 0; index < std::ssize(nest.accesses); ++index) {
    if (nest.accesses[index].array == kNone || nest.accesses[index].strides[reduced] == 0) continue;
    const AxisSet moves = nest.axes_of(index);
    for (int axis = 0; axis < nest.rank(); ++axis) {
      if (nest.axes[axis].role == Role::Map && !(moves & only(axis)) &&
          (nest.axes[axis].tile == kNone || nest.axes[axis].extent >= tile.min_tiled_dot_rows) &&
          nest.points(moves) > max_shared) {
        best = axis;
        max_shared = nest.points(moves);
      }
    }
  }
  if (best != kNone) {
    const auto rows = std::min<int64_t>({tile.dot_rows, nest.axes[best].extent, accumulators});
    nest.set_rows(only(best), static_cast<int>(rows));
    nest.schedule.interleaves_rows = nest.axes[reduced].extent >= tile.long_dot;
  }
  const int vectors = std::clamp(accumulators / nest.schedule.rows, 1, tile.dot_vectors);
  nest.schedule.vectors = static_cast<int>(std::bit_floor(static_cast<unsigned>(vectors)));
}

}  // namespace

double vectorize(Nest& nest, const Program& program, const Target& target) {
  const int lanes = lanes_for(nest, target);
  const CostModel model(nest, program, target.tuning, lanes);
  int best = kNone;
  double min_cost = model.cost(kNone);
  for (int axis = nest.rank(); axis-- > 0;) {
    if (nest.axes[axis].role == Role::Serial) continue;
    if (const double cost = model.cost(axis); cost < min_cost) {
      best = axis;
      min_cost = cost;
    }
  }
  if (best != kNone) {
    nest.axes[best].loop = Loop::Vector;
    nest.schedule.lanes = lanes;
    const Tuning::RegisterTile& tile = target.tuning.register_tile;
    const auto registers = static_cast<int>(
        share_of(target.vector_registers,
                 model.inner_arithmetic <= tile.light_body ? tile.light_share : tile.heavy_share));
    const int accumulators = std::max(1, registers / std::max(1, model.reductions));
    if (model.reductions == 0) {
      unroll_pointwise(nest, model.outer_arithmetic, target.tuning);
    } else if (nest.axes[best].role == Role::Reduce) {
      tile_inner_product(nest, accumulators, tile);
    } else {
      tile_outer_product(nest, accumulators, tile);
    }
  }
  return min_cost / target.tuning.costs.instructions_per_cycle;
}

}  // namespace quickmatch::cpu
