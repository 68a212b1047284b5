// Winograd's F(2x2, 3x3): 16 multiplications for each 2x2 outputs, where the direct sum takes 36.
//
// Its transforms only add and halve, so it is as accurate as the direct sum. Larger tiles save
// more, but lose several bits.
#pragma once

#include "ir/builder.h"

namespace quickmatch::cpu {

// Each gives no value unless it applies, and there are enough channels and positions to repay the
// transforms. Images come back as [n, height, width, channels].
Value winograd_conv(Value x, Value weight, const ConvSpec& spec);
Value winograd_input_grad(Value grad, Value weight, DimsRef input_shape, const ConvSpec& spec);
Value winograd_weight_grad(Value grad, Value x, DimsRef weight_shape, const ConvSpec& spec);

}  // namespace quickmatch::cpu
