#include "cpu/codegen/huge_angles.h"

#include <array>
#include <bit>
#include <cmath>

namespace quickmatch::cpu {
namespace {

using Uint128 = unsigned __int128;

// The bits of 1 / pi, from 2^63 down.
constexpr std::array<uint64_t, 20> kInversePi = {
    0x0000000000000000, 0x517cc1b727220a94, 0xfe13abe8fa9a6ee0, 0x6db14acc9e21c820,
    0xff28b1d5ef5de2b0, 0xdb92371d2126e970, 0x0324977504e8c90e, 0x7f0ef58e5894d39f,
    0x74411afa975da242, 0x74ce38135a2fbf20, 0x9cc8eb1cc1a99cfa, 0x4e422fc5defc941d,
    0x8ffc4bffef02cc07, 0xf79788c5ad05368f, 0xb69b3f6793e584db, 0xa7a31fb34f2ff516,
    0xba93dd63f5f2f8bd, 0x9e839cfbc5294975, 0x35fdafd88fc6ae84, 0x2b0198237e3db5d5};
constexpr uint64_t kQuarterPi = 0xc90fdaa22168c235;  // times 2^64

uint64_t high_word(Uint128 x) { return static_cast<uint64_t>(x >> 64); }

// The 64 bits that start `skipped` bits into a pair of words.
constexpr uint64_t bits_from(uint64_t high, uint64_t low, unsigned skipped) {
  return high << skipped | low >> 1 >> (63 - skipped);
}

// The 192 bits of the table that start at each of its bytes.
constexpr auto kWindows = [] {
  std::array<std::array<uint64_t, 3>, 8 * (kInversePi.size() - 3)> windows{};
  for (unsigned byte = 0; byte < windows.size(); ++byte) {
    for (unsigned at = byte / 8; uint64_t& word : windows[byte]) {
      word = bits_from(kInversePi[at], kInversePi[at + 1], byte % 8 * 8);
      ++at;
    }
  }
  return windows;
}();

// |angle| * 2^doublings / pi, modulo 2, with 127 bits of fraction. Higher bits of 1 / pi would add
// only even integers, and lower ones too little to matter.
Uint128 turns_of(double angle, unsigned doublings) {
  constexpr uint64_t kHiddenBit = uint64_t{1} << 52;
  const auto bits = std::bit_cast<uint64_t>(std::abs(angle));
  // The place in the table of the bit whose product with the significand's last is worth 1.
  const unsigned first = static_cast<unsigned>(bits >> 52) + doublings + 63 - 1023 - 52;
  const uint64_t significand = (bits % kHiddenBit + kHiddenBit) << first % 8;
  const auto& [high, middle, low] = kWindows[first / 8];
  const Uint128 lower = Uint128{significand} * middle + high_word(Uint128{significand} * low);
  return Uint128{significand * high + high_word(lower)} << 64 | static_cast<uint64_t>(lower);
}

// A signed fraction of 128 bits, times pi, rounded once. No f64 is so near to a multiple of pi / 2
// that the high word would hold only the sign.
double in_radians(Uint128 fraction) {
  const auto sign = static_cast<uint64_t>(static_cast<int64_t>(high_word(fraction)) >> 63);
  const uint64_t high = high_word(fraction) ^ sign;
  const unsigned zeros = std::countl_zero(high | 1);
  const uint64_t size = bits_from(high, static_cast<uint64_t>(fraction) ^ sign, zeros);
  const auto scale = std::bit_cast<double>(sign << 63 | uint64_t{1023 - 61 - zeros} << 52);
  return static_cast<double>(static_cast<int64_t>(high_word(Uint128{size} * kQuarterPi) >> 1)) *
         scale;
}

}  // namespace

void reduce_huge_angles(const double* angles, double* rests, uint64_t* multiples, int64_t count,
                        int64_t grid) {
  constexpr Uint128 kHalf = Uint128{1} << 126;
  const bool is_dense = grid == static_cast<int64_t>(AngleGrid::Both);
  const Uint128 shift = grid == static_cast<int64_t>(AngleGrid::ZerosOfCosine) ? kHalf : 0;
  for (int64_t lane = 0; lane < count; ++lane) {
    if (!std::isfinite(angles[lane]) || std::abs(angles[lane]) <= kHugeAngle) continue;
    const Uint128 turns = turns_of(angles[lane], is_dense ? 1 : 0) + shift;
    rests[lane] = in_radians(turns << 1) * (is_dense ? 0.5 : 1);
    multiples[lane] = high_word(turns + kHalf) >> 63;
  }
}

}  // namespace quickmatch::cpu
