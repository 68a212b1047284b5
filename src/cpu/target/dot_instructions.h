// The processors' dot instructions, one row of a table each.
//
// All of them work on 32-bit words of consecutive terms: two 16-bit values, or four bytes.
// Each lane multiplies a word of one operand by a word of the other, term by term, and adds the
// products to its accumulator. So a lane is one result, and nothing is summed across lanes.
#pragma once

#include <span>
#include <string_view>

#include "ir/type.h"

namespace quickmatch::cpu {

inline constexpr int kWordBits = 32;

struct DotInstruction {
  enum class Form : uint8_t {
    Accumulate,  // sum = intrinsic(sum, a, b)
    Multiply,    // sum += intrinsic(a, b)
    // The same in pairs of i16 lanes, which are widened after `max_steps` words at most. It is only
    // exact if b has four bits, as the products saturate otherwise.
    MultiplyBytes,
    Matrix2x2,   // each 128 bits hold 2x2 results, over two words
    MatrixUnit,  // 16x16 results over 16 words, in tile registers, with its operands in memory
  };
  // Multiply-adds in a cycle, as a multiple of float32's on the same processor.
  struct Rates {
    double amd = 0;
    double intel = 0;
    double arm = 0;
  };

  std::string_view name;
  std::string_view feature;  // as LLVM spells it
  int vector_bytes;
  DType a;  // the row operand, which is broadcast
  DType b;  // the column operand, which runs along the lanes
  Form form;
  std::string_view intrinsic;
  Rates rates;

  static constexpr int kMaxByteSteps = 8;  // 8 * 2 * 255 * 8 is just under 2^15

  int terms() const { return kWordBits / 8 / static_cast<int>(size_of(a)); }  // in a word
  // The rows and the words that one instruction takes.
  int side() const { return form == Form::MatrixUnit ? 16 : form == Form::Matrix2x2 ? 2 : 1; }
  bool needs_nibbles() const { return form == Form::MultiplyBytes; }
};

std::span<const DotInstruction> dot_instructions();

// A row that a target uses.
struct Dot {
  const DotInstruction* instruction = nullptr;
  double rate = 0;
  // The row's portable expansion stands in for its intrinsic, so that its layouts and schedules run
  // on any processor.
  bool is_emulated = false;

  explicit operator bool() const { return instruction != nullptr; }
  const DotInstruction* operator->() const { return instruction; }
};

}  // namespace quickmatch::cpu
