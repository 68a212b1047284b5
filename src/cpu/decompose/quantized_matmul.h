// Matmuls whose operands are expanded from small integers.
//
// What is constant along a stretch of the sum is taken out of it. With weights w = (q - z) * s,
// where s belongs to a group g of terms, and activations x = (p - y) * t, where y and t belong to a
// row:
//
//   sum over k of x * w  =  t * (sum over g of s * (sum over k in g of p * (q - z))  -  y * sum
//   over k of w)
//
// The inner sum is an exact integer one, and the last depends on the weights alone. If x is plain
// floats, the weights are expanded where they are used, and never stored whole. Nothing is
// quantized that the program did not quantize.
#pragma once

#include "cpu/decompose/dequantization.h"
#include "cpu/ir/argument_bounds.h"
#include "cpu/target/target.h"

namespace quickmatch::cpu {

// It follows one graph as that grows.
class QuantizedMatmuls {
 public:
  QuantizedMatmuls(const Target& target, const ArgumentBounds& bounds)
      : target_(target), bounds_(bounds) {}

  // As `dot`, or nothing if b is not expanded from bytes in a way that this can use.
  Value expand(Value a, Value b);

 private:
  const Target& target_;
  const ArgumentBounds& bounds_;
  DequantizationReader reader_;
};

}  // namespace quickmatch::cpu
