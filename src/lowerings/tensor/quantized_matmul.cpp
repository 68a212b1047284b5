// PyTorch's own matmuls of quantized operands, spelled as their dequantization and a plain matmul.
#include <llvm/ADT/STLExtras.h>

#include "lowerings/promotion.h"

namespace quickmatch::lowering {
namespace {

using enum DType;

Value linear(Value x, Value weights) {
  return dot(x, transpose(convert(weights, x.dtype()), 0, 1));
}

// Takes the bytes of [blocks, depth, width / 2] apart into [blocks * width, depth]. In a whole
// block, a byte holds a column of each half. In the last, narrower block, it holds two neighbours.
Value unpack_int4(Value bytes, int64_t depth, int64_t width, bool is_whole) {
  const int64_t blocks = bytes.elements() / (depth * width / 2);
  bytes = transpose(reshape(bytes, {blocks, depth, width / 2}), 1, 2);
  bytes = unsqueeze(bytes, is_whole ? 1 : 2);
  return reshape(concat({bytes & 15, shift_right(bytes, 4)}, is_whole ? 1 : 2),
                 {blocks * width, depth});
}

const Registrar quantized([] {
  lower("_int_mm", [](Call& call, Value a, Value b) {
    decline_unless(a.rank() == 2 && b.rank() == 2 && is_byte(a.dtype()) && b.dtype() == I8);
    decline_unless_out_is(call, I32);
    return dot(a, b);
  });

  lower("_weight_int8pack_mm", [](const Tensor& x, const Tensor& weights, Value scales) {
    const Math math(Domain::Floats, {x, scales});
    decline_unless(x.rank() == 2 && weights.rank() == 2 && weights.dtype() == I8 &&
                   x.dtype() != F64);
    decline_unless(x.strides[1] == 1 && weights.strides == row_major_strides(weights.shape()));
    decline_unless(scales.shape() == Dims{weights.size(0)});
    return math.result(linear(x, weights) * math(scales));
  });

  lower("_weight_int4pack_mm_for_cpu", [](Call& call, const Tensor& x, const Tensor& packed,
                                          int64_t group, const Tensor& scales_and_zeros) {
    const Math math(Domain::Floats, {x, scales_and_zeros});
    const int64_t width = call.int4_block_columns();
    decline_unless(width > 0, "the layout of its weights is not known on this processor");
    decline_unless(x.rank() == 2 && packed.rank() == 2 && packed.dtype() == U8 && x.dtype() != F64);
    for (const Tensor* each : {&x, &packed, &scales_and_zeros})
      decline_unless(each->strides == row_major_strides(each->shape()));
    const int64_t columns = packed.size(0);
    const int64_t depth = x.size(1);
    decline_unless(llvm::is_contained({32, 64, 128, 256}, group) && depth > 0 &&
                   depth % group == 0);
    decline_unless(columns > 0 && columns % 16 == 0 && 2 * packed.size(1) == depth);
    decline_unless(scales_and_zeros.shape() == Dims{depth / group, columns, 2});

    const Value bytes = reshape(packed, {packed.elements()});
    const int64_t whole = columns / width * width;
    std::vector<Value> parts;
    for (const auto& [first, count] :
         {std::pair<int64_t, int64_t>{0, whole}, {whole, columns - whole}}) {
      if (count == 0) continue;
      const Value codes = unpack_int4(slice(bytes, 0, first * depth / 2, count * depth / 2), depth,
                                      std::min(count, width), count >= width);
      const Value by_group = math(transpose(slice(scales_and_zeros, 1, first, count), 0, 1));
      const Value centered = convert(reshape(codes, {count, depth / group, group}), F32) - 8;
      const Value weights = centered * slice(by_group, 2, 0, 1) + slice(by_group, 2, 1, 1);
      parts.push_back(linear(x, reshape(weights, {count, depth})));
    }
    return math.result(concat(parts, 1));
  });
});

}  // namespace
}  // namespace quickmatch::lowering
