// Dimensions and shapes by eager's rules, and the reshaping and indexing that lowerings share.
#pragma once

#include <llvm/ADT/STLExtras.h>

#include "lowerings/lowering.h"

namespace quickmatch::lowering {

// For lowerings that do not handle a tensor with no elements.
inline void decline_if_empty(DimsRef shape) {
  decline_unless(product(shape) > 0, "a tensor is empty");
}

// Counts a negative `dim` from the end. Rank 0 accepts what rank 1 does.
int64_t wrap_dim(int64_t dim, int64_t rank);
Dims dims_between(int64_t first, int64_t end);
inline Dims all_dims(Value x) { return dims_between(0, x.rank()); }
// The dimensions to reduce over, wrapped. An absent or empty list means all of them.
Dims reduced_dims(Value x, const std::optional<Dims>& dims);
int64_t elements_along(Value x, DimsRef dims);
Dims with_size(Dims shape, int64_t dim, int64_t size);
Dims concat_dims(DimsRef first, DimsRef second);
// `count` values, from a list such as a stride or a padding that may hold one value for all.
Dims per_dimension(DimsRef values, size_t count);
// The last `rank` sizes of an input that has channels, and perhaps a batch, before them.
Dims spatial_sizes(Value x, size_t rank);
bool suggests_channels_last(const Tensor& x);

inline Value flattened(Value x) { return reshape(x, {x.elements()}); }
inline Value at_least_1d(Value x) { return x.rank() == 0 ? flattened(x) : x; }
// Appends unit dimensions, so that x broadcasts from dimension `dim` of a value of rank `rank`.
Value aligned_at(Value x, int64_t dim, int64_t rank);
inline bool is_index(Value x) { return x.dtype() == DType::I64 || x.dtype() == DType::I32; }
// Gathers along consecutive dimensions from `dim`. The indices' broadcast shape replaces those.
Value take(Value x, int64_t dim, Values indices);
// The matching scatter. `updates` broadcasts to the shape that `take` would return.
Value put(Value x, int64_t dim, Values indices, Value updates, Combiner combiner);

}  // namespace quickmatch::lowering
