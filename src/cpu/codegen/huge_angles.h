// The reduction of angles that are too large for a few parts of pi, by Payne and Hanek's method.
// It is library code that the kernels call, since it takes wide integers and a table.
#pragma once

#include <cstdint>

namespace quickmatch::cpu {

inline constexpr double kHugeAngle = 0x1p44;
inline constexpr const char* kReduceHugeAnglesSymbol = "reduce_huge_angles";

// The points from the nearest of which an angle is measured.
enum class AngleGrid : uint8_t {
  ZerosOfSine,    // n * pi
  ZerosOfCosine,  // (n - 1/2) * pi
  Both,           // n * pi / 2
};

// For each finite angle above kHugeAngle in magnitude, gives the rest of that magnitude from the
// nearest point, and that point's n, of which only the lowest bit is right. Others are left alone.
void reduce_huge_angles(const double* angles, double* rests, uint64_t* multiples, int64_t count,
                        int64_t grid);

}  // namespace quickmatch::cpu
