// Attention over a paged key-value cache. Block tables and lengths are inputs of the graph, so one
// compiled graph serves every context length.
#include <cmath>

#include "lowerings/arithmetic.h"
#include "lowerings/promotion.h"
#include "lowerings/shapes.h"

namespace quickmatch::lowering {
namespace {

// With more query rows for each key head than this, it is faster to copy the pages into one array.
constexpr int64_t kMaxRowsInPlace = 16;
// A long context is summed in parts of about this many tokens, which can run on different threads.
constexpr int64_t kTokensPerPart = 512;

// The keys, the values and how each sequence finds its own.
struct Pages {
  Value keys;     // [blocks, block size, key heads, depth]
  Value values;   // the same, with a depth of their own
  Value tables;   // [batch, pages]
  Value lengths;  // i64 [batch]

  int64_t block_size() const { return keys.size(1); }
  int64_t heads() const { return keys.size(2); }

  // How many of a sequence's tokens lie at or after each place, which are `step` tokens apart.
  Value tokens_from(DimsRef places, int64_t step) const {
    const Value position = reshape(iota(keys.graph(), {product(places)}, 0), places) * step;
    return aligned_at(lengths, 0, 1 + std::ssize(places)) - position;
  }
};

bool are_caches(Value keys, Value values) {
  return keys.rank() == 4 && values.rank() == 4 && is_float(keys.dtype()) &&
         keys.dtype() == values.dtype() && keys.elements() > 0 && values.elements() > 0 &&
         with_size(keys.shape(), 3, values.size(3)) == values.shape();
}

// The causal mask: how many of the sequence's last tokens each query token must not attend to.
Value later_tokens(Graph& graph, int64_t tokens) { return tokens - 1 - iota(graph, {tokens}, 0); }

// Reads each page in place, once for the scores and once for the output. The selects inside the
// sums mask whatever unused slots hold, and let a backend skip those slots.
Value attend_in_place(Value query, const Pages& pages, double scale) {
  const int64_t batch = query.size(0);
  const int64_t width = pages.tables.size(1);
  const int64_t parts = std::clamp<int64_t>(width * pages.block_size() / kTokensPerPart, 1, width);
  const int64_t part_width = (width + parts - 1) / parts;
  const Value tables = reshape(pad(pages.tables, {0, 0}, {0, parts * part_width - width}, 0),
                               {batch, parts, part_width});

  // Values are [batch, part, page, slot, key head, token, head of the group, depth].
  constexpr int kRank = 8;
  const auto read = [&](Value cache) {
    return unsqueeze(unsqueeze(convert(gather(cache, {tables}), query.dtype()), 5), 5);
  };
  const Value left = pages.tokens_from({parts, part_width, pages.block_size()}, 1);
  const Value has_token = aligned_at(left > 0, 0, kRank);
  const Value has_page =
      aligned_at(pages.tokens_from({parts, part_width}, pages.block_size()) > 0, 0, kRank);
  const Value rows = permute(query, {0, 2, 1, 3, 4});
  const Value queries =
      reshape(rows, concat_dims({batch, 1, 1, 1}, DimsRef(rows.shape()).drop_front()));

  const Value dots = sum(where(has_token, queries * read(pages.keys), 0), {7}, true);
  const Value is_visible =
      query.size(1) == 1 ? has_token
                         : aligned_at(left, 0, kRank) >
                               aligned_at(later_tokens(query.graph(), query.size(1)), 5, kRank);
  const Value scores = where(is_visible, dots * scale, -kInfinity);
  const Value max_score = reduce(scores, Combiner::Max, {1, 2, 3}, true);
  const Value weights = exp(scores - where(equal(max_score, -kInfinity), 0, max_score));
  const Value total = sum(weights, {1, 2, 3});
  const Value terms = where(has_page, where(has_token, weights * read(pages.values), 0), 0);
  const Value output = sum(sum(terms, {2, 3}), {1}) / where(equal(total, 0), 1, total);
  return permute(output, {0, 2, 1, 3, 4});
}

Value attend_to_a_copy(Value query, const Pages& pages, double scale) {
  const int64_t batch = query.size(0);
  const int64_t tokens = query.size(1);
  const int64_t context = pages.tables.size(1) * pages.block_size();
  const Value left = pages.tokens_from({context}, 1);
  const auto read = [&](Value cache) {
    const Value copy =
        reshape(gather(cache, {pages.tables}), {batch, context, pages.heads(), cache.size(3)});
    return transpose(where(aligned_at(left > 0, 0, 4), convert(copy, query.dtype()), 0), 1, 2);
  };
  const Value is_visible =
      reshape(left, {batch, 1, 1, context}) > unsqueeze(later_tokens(query.graph(), tokens), 1);
  const Value heads = reshape(query, {batch, tokens, query.size(2) * query.size(3), query.size(4)});
  const AttentionResult result =
      attention({.query = transpose(heads, 1, 2),
                 .key = read(pages.keys),
                 .value = read(pages.values),
                 .bias = where(is_visible, constant_like(query, 0), -kInfinity),
                 .scale = scale});
  return transpose(result.output, 1, 2);
}

Value paged_attention(Value query, Value keys, Value values, Value tables, Value lengths,
                      std::optional<double> scale) {
  decline_unless((query.rank() == 3 || query.rank() == 4) && is_float(query.dtype()) &&
                 are_caches(keys, values) && tables.rank() == 2 && lengths.rank() == 1 &&
                 is_index(tables) && is_index(lengths));
  decline_if_empty(tables.shape());
  decline_if_empty(query.shape());
  const int64_t batch = query.size(0);
  const int64_t tokens = query.rank() == 4 ? query.size(1) : 1;
  const int64_t heads = query.size(query.rank() - 2);
  const int64_t depth = query.size(query.rank() - 1);
  const Pages pages{keys, values, tables, convert(lengths, DType::I64)};
  decline_unless(tables.size(0) == batch && lengths.size(0) == batch && depth == keys.size(3) &&
                 heads % pages.heads() == 0);

  const int64_t width = tables.size(1);
  check((equal(pages.lengths, 0) | (pages.lengths >= tokens)) &
        (pages.lengths <= width * pages.block_size()));
  check((pages.tokens_from({width}, pages.block_size()) <= 0) |
        ((tables >= 0) & (convert(tables, DType::I64) < keys.size(0))));

  const int64_t group = heads / pages.heads();
  const auto attend = tokens * group <= kMaxRowsInPlace ? attend_in_place : attend_to_a_copy;
  const Value output = attend(reshape(widen(query), {batch, tokens, pages.heads(), group, depth}),
                              pages, scale.value_or(1 / std::sqrt(static_cast<double>(depth))));
  return convert(reshape(output, with_size(query.shape(), query.rank() - 1, values.size(3))),
                 query.dtype());
}

void write_to_cache(Call& call, Value key, Value value, const Tensor& keys, const Tensor& values,
                    Value slots) {
  decline_unless(are_caches(keys, values) && is_index(slots));
  const int64_t count = keys.size(0) * keys.size(1);
  check((slots >= 0) & (convert(slots, DType::I64) < count));
  for (const auto& [cache, update] : {std::pair(keys, key), std::pair(values, value)}) {
    const Dims token = {cache.size(2), cache.size(3)};
    decline_unless(is_float(update.dtype()) && update.shape() == concat_dims(slots.shape(), token));
    const Value written = scatter(reshape(cache, concat_dims({count}, token)), {slots},
                                  convert(update, cache.dtype()), Combiner::Replace);
    call.write(cache, reshape(written, cache.shape()));
  }
}

const Registrar paged([] {
  lower("quickmatch::paged_attention", paged_attention);
  lower("quickmatch::write_to_cache", write_to_cache);
});

}  // namespace
}  // namespace quickmatch::lowering
