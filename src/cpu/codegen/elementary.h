// Elementary functions on f32 and f64 lanes, within about two units in the last place.
#pragma once

#include "cpu/codegen/lanes.h"

namespace quickmatch::cpu {

Lanes exp(Lanes x);
Lanes expm1(Lanes x);
Lanes log(Lanes x);
Lanes log1p(Lanes x);
Lanes tanh(Lanes x);
Lanes erf(Lanes x);
Lanes sin(Lanes x);
Lanes cos(Lanes x);
Lanes tan(Lanes x);
Lanes pow(Lanes base, Lanes exponent);
Lanes atan2(Lanes y, Lanes x);
Lanes fmod(Lanes x, Lanes y);  // exact
// Truncated division of 64-bit integers, in f64 where that is exact. It must not overflow.
Lanes divide_wide_integers(Lanes x, Lanes y, bool is_signed);

}  // namespace quickmatch::cpu
