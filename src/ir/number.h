// How a Constant's word holds a number of each element type.
#pragma once

#include <cstdint>

#include "ir/type.h"

namespace quickmatch {

// `value` wrapped around to an integer type, and extended again. To bool it is `value != 0`.
int64_t wrap_to(DType dtype, int64_t value);

// The nearest value of a float type.
double round_to(DType dtype, double value);

// The least and the greatest value of bool or of an integer type. u64's greatest is -1.
int64_t least_integer(DType dtype);
int64_t greatest_integer(DType dtype);

}  // namespace quickmatch
