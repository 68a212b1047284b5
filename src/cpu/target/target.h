// The processor that code is generated for.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "cpu/target/dot_instructions.h"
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
  std::vector<Dot> dots;  // the dot instructions that are worth using, the fastest first
  Tuning tuning;

  bool has(const std::string& feature) const;  // has("avx512f")
  bool is_x86() const;
  bool has_dot(DType a, DType b) const;
  bool has_matrix_unit_for(DType b) const;

  // Keeps only the dot instruction of this name, or none for "none". If the processor lacks it, its
  // portable expansion stands in. Throws Error, which lists the names, on any other.
  void force_dot(std::string_view name);

  // This processor's instruction set. The embedder, which links cpuinfo, fills in the caches.
  static Target host();
  // "sse2", "avx2", "avx512" or "neon": a typical processor of that kind, with no optional dot
  // instructions. "alderlake", "znver4", "sapphirerapids", "graniterapids" and "neoverse-v2" have
  // theirs.
  static Target named(const std::string& name);
};

}  // namespace quickmatch::cpu
