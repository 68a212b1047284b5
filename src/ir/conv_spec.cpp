#include "ir/conv_spec.h"

#include "support/errors.h"

namespace quickmatch {

Dims ConvSpec::encode() const {
  require(padding.size() == stride.size() && dilation.size() == stride.size(),
          "conv: the stride, the padding and the dilation must have one length");
  Dims ints{groups};
  for (const Dims* part : {&stride, &padding, &dilation}) ints.append(*part);
  return ints;
}

ConvSpec ConvSpec::decode(DimsRef ints) {
  require(ints.size() % 3 == 1, "conv: ", Listed{ints}, " is not a list of its attributes");
  const size_t rank = ints.size() / 3;
  return {Dims(ints.slice(1, rank)), Dims(ints.slice(1 + rank, rank)), Dims(ints.take_back(rank)),
          ints[0]};
}

Dims ConvSpec::output_shape(DimsRef input_shape, DimsRef weight_shape) const {
  const size_t rank = stride.size();
  require(input_shape.size() == rank + 2 && weight_shape.size() == rank + 2 &&
              padding.size() == rank && dilation.size() == rank,
          "conv: the input ", Listed{input_shape}, " and the weight ", Listed{weight_shape},
          " do not have ", rank, " spatial dimensions");
  require(groups > 0 && weight_shape[0] % groups == 0 && input_shape[1] % groups == 0 &&
              input_shape[1] / groups == weight_shape[1],
          "conv: the input ", Listed{input_shape}, " does not fit the weight ",
          Listed{weight_shape}, " in ", groups, " groups");
  constexpr int64_t kLimit = int64_t{1} << 31;  // so that nothing below overflows
  const auto is_positive = [](int64_t value) { return value > 0 && value < kLimit; };
  Dims shape{input_shape[0], weight_shape[0]};
  for (size_t dim = 0; dim < rank; ++dim) {
    const int64_t kernel = weight_shape[dim + 2];
    require(stride[dim] > 0 && is_positive(dilation[dim]) && is_positive(kernel) &&
                padding[dim] >= 0 && padding[dim] < kLimit,
            "conv: the stride, padding, dilation or kernel size of dimension ", dim + 2,
            " is out of range");
    const int64_t room = input_shape[dim + 2] + 2 * padding[dim] - dilation[dim] * (kernel - 1) - 1;
    require(room >= 0, "conv: the weight ", Listed{weight_shape},
            " is larger than the padded input ", Listed{input_shape});
    shape.push_back(room / stride[dim] + 1);
  }
  return shape;
}

}  // namespace quickmatch
