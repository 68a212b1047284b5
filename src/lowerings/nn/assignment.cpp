// linear_sum_assignment, with SciPy's conventions.
#include "lowerings/promotion.h"
#include "lowerings/shapes.h"

namespace quickmatch::lowering {
namespace {

const Registrar assignment([] {
  lower("quickmatch::linear_sum_assignment", [](Value cost, bool maximize) {
    decline_unless(cost.rank() >= 2);
    decline_if_empty(cost.shape());
    const Dims shape = cost.shape();
    const DimsRef batch = DimsRef(shape).drop_back(2);
    const int64_t rows = shape[batch.size()];
    const int64_t pairs = std::min(rows, shape.back());
    Value costs = reshape(cost, {product(batch), rows, shape.back()});
    costs = is_float(costs.dtype()) ? widen(costs) : convert(costs, DType::F64);
    if (maximize) costs = -costs;

    const Value picked = assign(rows == pairs ? costs : transpose(costs, 1, 2));
    check(picked >= 0);
    const Value pickers = iota(cost.graph(), picked.shape(), 1);
    std::array<Value, 2> indices = {pickers, picked};
    if (rows > pairs) {
      // Columns have picked rows, and pairs are listed by row.
      const Value rank = sum(convert(unsqueeze(picked, 1) < unsqueeze(picked, 2), DType::I64), {2});
      const Value matrix = iota(cost.graph(), picked.shape(), 0);
      const auto sorted = [&](Value x) { return scatter(x, {matrix, rank}, x, Combiner::Replace); };
      indices = {sorted(picked), sorted(pickers)};
    }
    for (Value& each : indices) each = reshape(each, concat_dims(batch, {pairs}));
    return indices;
  });
});

}  // namespace
}  // namespace quickmatch::lowering
