// Generalizes samples of one program, traced at different sizes, to a function of any sizes.
//
//   reshape f32[3,11,8] -> f32[33,8]
//   reshape f32[5,17,8] -> f32[85,8]     dynamic_reshape f32[?,?,8] to (size 0 * size 1, 8)
//   reshape f32[7,13,8] -> f32[91,8]
//
// Each number that varies must be the same simple expression, in every sample, of the sizes of
// earlier values. The caller chooses enough samples, with unrelated sizes, to rule out chance.
#pragma once

#include "pjrt/text/function.h"

namespace quickmatch::pjrt {

// Returns StableHLO. Throws Error, and says why, if the samples are not of one such function.
std::string write_dynamic_stablehlo(Span<Function> samples);

}  // namespace quickmatch::pjrt
