// The processor that code is generated for.
#pragma once

#include <cstdint>
#include <string>

#include "cpu/target/tuning.h"

namespace quickmatch::cpu {

inline constexpr int64_t kCacheLine = 64;

struct Target {
  std::string triple;
  std::string cpu;
  std::string features;  // as LLVM spells them: "+avx2,+fma"
  int vector_bytes = 16;
  int vector_registers = 16;
  int64_t l1_bytes = int64_t{32} << 10;  // data caches of one core
  int64_t l2_bytes = int64_t{512} << 10;
  Tuning tuning;

  bool has(const std::string& feature) const;  // has("avx512f")
  bool is_x86() const;

  // This processor's instruction set. The embedder, which links cpuinfo, fills in the caches.
  static Target host();
  // "sse2", "avx2", "avx512" or "neon": a typical processor of that kind.
  static Target named(const std::string& name);
};

}  // namespace quickmatch::cpu
