// The attributes of a convolution, and the shape of its result.
#pragma once

#include "ir/type.h"

namespace quickmatch {

struct ConvSpec {
  Dims stride;  // these three have one entry for each spatial dimension
  Dims padding;
  Dims dilation;
  int64_t groups = 1;

  Dims encode() const;  // groups, stride..., padding..., dilation...
  static ConvSpec decode(DimsRef ints);
  Dims output_shape(DimsRef input_shape, DimsRef weight_shape) const;
};

}  // namespace quickmatch
