// Winograd's F(2x2, 3x3): 16 multiplications for each 2x2 outputs, where the direct sum takes 36.
//
// Its transforms only add and halve, so it is as accurate as the direct sum. Larger tiles save
// more, but lose several bits.
#pragma once

#include "cpu/target/machine.h"
#include "ir/builder.h"

namespace quickmatch::cpu {

// The transforms subtract, so an infinity or a huge value could give a NaN where the direct sum has
// none. A check with this origin fails instead, and the graph must then convolve directly.
inline constexpr int32_t kWinogradCheck = -2;

// The results that are still to be checked. Nothing is fused across a check, so they share one.
class WinogradGuard {
 public:
  // The dimensions after the first two are summed at once, in the kernel that has the result.
  Value watch(Value result);
  void check();

 private:
  std::vector<Value> magnitudes_;
};

// Each gives no value unless it applies, and there are enough channels and positions to repay the
// transforms. Images come back as [n, height, width, channels].
Value winograd_conv(Value x, Value weight, const ConvSpec& spec, const Machine& machine,
                    WinogradGuard& guard);
Value winograd_input_grad(Value grad, Value weight, DimsRef input_shape, const ConvSpec& spec,
                          const Machine& machine, WinogradGuard& guard);
Value winograd_weight_grad(Value grad, Value x, DimsRef weight_shape, const ConvSpec& spec,
                           const Machine& machine, WinogradGuard& guard);

}  // namespace quickmatch::cpu
