// Operations that rearrange elements in a fixed pattern.
#include <llvm/ADT/STLExtras.h>

#include "lowerings/promotion.h"
#include "lowerings/shapes.h"

namespace quickmatch::lowering {
namespace {

Value rolled(Value x, int64_t dim, int64_t shift) {
  const int64_t size = x.size(dim);
  const int64_t moved = size == 0 ? 0 : (shift % size + size) % size;
  if (moved == 0) return x;
  return concat({slice(x, dim, size - moved, moved), slice(x, dim, 0, size - moved)}, dim);
}

// Each element's column minus its row.
Value diagonal_number(Value x) {
  const Dims matrix(DimsRef(x.shape()).take_back(2));
  return iota(x.graph(), matrix, 1) - iota(x.graph(), matrix, 0);
}

// Splits the last three dimensions into `parts`, reorders those, and merges them into `merged`.
Value shuffled(Value x, DimsRef parts, DimsRef order, DimsRef merged) {
  const Dims batch(DimsRef(x.shape()).drop_back(3));
  Dims whole_order = dims_between(0, std::ssize(batch));
  for (const int64_t dim : order) whole_order.push_back(std::ssize(batch) + dim);
  return reshape(permute(reshape(x, concat_dims(batch, parts)), whole_order),
                 concat_dims(batch, merged));
}

std::array<int64_t, 3> image_shape(Value x, int64_t factor) {
  decline_if_empty(x.shape());
  decline_unless(x.rank() >= 3 && factor > 0 && factor < (1 << 16));
  return {x.size(x.rank() - 3), x.size(x.rank() - 2), x.size(x.rank() - 1)};
}

const Registrar joining([] {
  lower("cat", [](Call& call, const std::vector<Tensor>& tensors, int64_t dim) {
    const DType dtype = result_type(call, tensors);
    std::vector<Value> parts;
    for (const Tensor& tensor : tensors) {
      // Eager skips a tensor of shape [0], whatever the shapes of the others.
      if (tensor.shape() != Dims{0}) parts.push_back(convert(tensor, dtype));
    }
    if (parts.empty()) return full(call.graph, {dtype, {0}}, 0);
    return concat(parts, wrap_dim(dim, parts.front().rank()));
  });

  lower("repeat", [](Value x, DimsRef repeats) {
    decline_unless(std::ssize(repeats) >= x.rank());
    const Dims sizes = concat_dims(Dims(repeats.size() - x.rank(), 1), x.shape());
    Dims spaced;
    Dims tiled;
    Dims merged;
    for (const auto [count, size] : llvm::zip(repeats, sizes)) {
      decline_unless(count >= 0 && count <= std::numeric_limits<int32_t>::max());
      spaced.append({1, size});
      tiled.append({count, size});
      merged.push_back(count * size);
    }
    return reshape(broadcast_to(reshape(x, spaced), tiled), merged);
  });
});

const Registrar reordering([] {
  lower("flip", Strides::Preserve, [](Value x, const Dims& dims) {
    return dims.empty() ? x : reverse(x, reduced_dims(x, dims));
  });
  lower("roll", Strides::MemoryFormat, [](Value x, DimsRef shifts, DimsRef dims) {
    if (dims.empty() && shifts.size() == 1)
      return reshape(rolled(flattened(x), 0, shifts[0]), x.shape());
    decline_unless(x.rank() > 0, "the input is 0-dim");
    decline_unless(!dims.empty() && shifts.size() == dims.size());
    for (const auto [dim, shift] : llvm::zip(dims, shifts))
      x = rolled(x, wrap_dim(dim, x.rank()), shift);
    return x;
  });

  lower("tril",
        [](Value x, int64_t diagonal) { return where(diagonal_number(x) <= diagonal, x, 0); });
  lower("triu",
        [](Value x, int64_t diagonal) { return where(diagonal_number(x) >= diagonal, x, 0); });

  lower("pixel_shuffle", [](Call& call, const Tensor& x, int64_t factor) {
    call.lay_out(0, Strides::MemoryFormat, x);
    const auto [channels, height, width] = image_shape(x, factor);
    const int64_t fewer = channels / (factor * factor);
    return shuffled(x, {fewer, factor, factor, height, width}, {0, 3, 1, 4, 2},
                    {fewer, height * factor, width * factor});
  });
  lower("pixel_unshuffle", [](Call& call, const Tensor& x, int64_t factor) {
    call.lay_out(0, Strides::MemoryFormat, x);
    const auto [channels, height, width] = image_shape(x, factor);
    return shuffled(x, {channels, height / factor, factor, width / factor, factor}, {0, 2, 4, 1, 3},
                    {channels * factor * factor, height / factor, width / factor});
  });
  lower("channel_shuffle", Strides::MemoryFormat, [](Value x, int64_t groups) {
    decline_unless(x.rank() > 2 && groups > 0 && x.size(1) % groups == 0);
    Dims split = with_size(x.shape(), 1, x.size(1) / groups);
    split.insert(split.begin() + 1, groups);
    return reshape(transpose(reshape(x, split), 1, 2), x.shape());
  });
});

const Registrar copies([] {
  lower("unbind_copy.int", [](Value x, int64_t dim) {
    decline_unless(x.rank() > 0);
    dim = wrap_dim(dim, x.rank());
    Dims shape = x.shape();
    shape.erase(shape.begin() + dim);
    std::vector<Value> parts;
    for (int64_t index = 0; index < x.size(dim); ++index)
      parts.push_back(reshape(slice(x, dim, index, 1), shape));
    return parts;
  });
  lower("copy_", [](Value self, Value source) {
    return broadcast_to(convert(source, self.dtype()), self.shape());
  });
});

}  // namespace
}  // namespace quickmatch::lowering
