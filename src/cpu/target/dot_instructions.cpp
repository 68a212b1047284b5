#include "cpu/target/dot_instructions.h"

namespace quickmatch::cpu {
namespace {

using enum DType;
using enum DotInstruction::Form;

// A rate counts the additions and widenings that go with an instruction. A flag is no guide: on
// Intel's cores, vdpbf16ps does half as many multiply-adds in a cycle as float32 does.
// clang-format off
constexpr DotInstruction kInstructions[] = {
  // name                 feature       bytes  a     b     form           intrinsic                          AMD  Intel Arm
  {"sse2-pmaddwd",        "sse2",       16,    I16,  I16,  Multiply,      "llvm.x86.sse2.pmadd.wd",          {2,   2}},
  {"avx2-pmaddwd",        "avx2",       32,    I16,  I16,  Multiply,      "llvm.x86.avx2.pmadd.wd",          {2,   1.5}},
  {"avx2-pmaddubsw",      "avx2",       32,    U8,   I8,   MultiplyBytes, "llvm.x86.avx2.pmadd.ub.sw",       {3,   2.4}},
  {"avxvnni-vpdpwssd",    "avxvnni",    32,    I16,  I16,  Accumulate,    "llvm.x86.avx512.vpdpwssd.256",    {2,   2}},
  {"avxvnni-vpdpbusd",    "avxvnni",    32,    U8,   I8,   Accumulate,    "llvm.x86.avx512.vpdpbusd.256",    {4,   4}},
  {"avx512-pmaddwd",      "avx512bw",   64,    I16,  I16,  Multiply,      "llvm.x86.avx512.pmaddw.d.512",    {1.9, 1}},
  {"avx512-pmaddubsw",    "avx512bw",   64,    U8,   I8,   MultiplyBytes, "llvm.x86.avx512.pmaddubs.w.512",  {3,   1.7}},
  {"avx512-vpdpwssd",     "avx512vnni", 64,    I16,  I16,  Accumulate,    "llvm.x86.avx512.vpdpwssd.512",    {2,   2}},
  {"avx512-vpdpbusd",     "avx512vnni", 64,    U8,   I8,   Accumulate,    "llvm.x86.avx512.vpdpbusd.512",    {3.5, 4}},
  {"avx512-vdpbf16ps",    "avx512bf16", 64,    BF16, BF16, Accumulate,    "llvm.x86.avx512bf16.dpbf16ps.512", {2,  0.5}},
  {"amx-tdpbusd",         "amx-int8",   64,    U8,   I8,   MatrixUnit,    "llvm.x86.tdpbusd.internal",       {0,   32}},
  {"amx-tdpbf16ps",       "amx-bf16",   64,    BF16, BF16, MatrixUnit,    "llvm.x86.tdpbf16ps.internal",     {0,   16}},
  {"amx-tdpfp16ps",       "amx-fp16",   64,    F16,  F16,  MatrixUnit,    "llvm.x86.tdpfp16ps.internal",     {0,   16}},
  {"neon-sdot",           "dotprod",    16,    I8,   I8,   Accumulate,    "llvm.aarch64.neon.sdot.v4i32.v16i8",  {.arm = 4}},
  {"neon-smmla",          "i8mm",       16,    I8,   I8,   Matrix2x2,     "llvm.aarch64.neon.smmla.v4i32.v16i8", {.arm = 6}},
  {"neon-bfdot",          "bf16",       16,    BF16, BF16, Accumulate,    "llvm.aarch64.neon.bfdot.v4f32.v8bf16", {.arm = 2}},
  {"neon-bfmmla",         "bf16",       16,    BF16, BF16, Matrix2x2,     "llvm.aarch64.neon.bfmmla",        {.arm = 3}},
};
// clang-format on

}  // namespace

std::span<const DotInstruction> dot_instructions() { return kInstructions; }

}  // namespace quickmatch::cpu
