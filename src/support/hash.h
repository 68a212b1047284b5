// A fast hash of bytes, which is the same in every process. It is not cryptographic.
#pragma once

#include <cstdint>
#include <cstring>
#include <string_view>

namespace quickmatch {

// It takes sixteen bytes for each multiplication, because a key is hashed for every recorded call.
inline uint64_t hash_bytes(std::string_view bytes) {
  // The fractional bits of the square roots of 3, 5 and 7.
  constexpr uint64_t kSalts[] = {0xbb67ae8584caa73b, 0x3c6ef372fe94f82b, 0xa54ff53a5f1d36f1};
  const auto mix = [](uint64_t a, uint64_t b) {
    const __uint128_t product = static_cast<__uint128_t>(a) * b;
    return static_cast<uint64_t>(product) ^ static_cast<uint64_t>(product >> 64);
  };
  uint64_t state = mix(bytes.size() ^ kSalts[0], kSalts[1]);
  const auto absorb = [&](const char* data, size_t size) {
    uint64_t words[2] = {};
    std::memcpy(words, data, size);
    state = mix(words[0] ^ kSalts[2], words[1] ^ state);
  };
  for (; bytes.size() >= 16; bytes.remove_prefix(16)) absorb(bytes.data(), 16);
  if (bytes.size() == 8) {
    absorb(bytes.data(), 8);  // most keys are whole words, and a constant size needs no call
  } else if (!bytes.empty()) {
    absorb(bytes.data(), bytes.size());
  }
  return mix(state ^ kSalts[0], kSalts[2]);
}

}  // namespace quickmatch
