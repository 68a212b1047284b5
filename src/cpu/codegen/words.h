// Narrow values as the bit fields of 32-bit words.
#pragma once

#include <optional>

#include "cpu/codegen/lanes.h"

namespace quickmatch::cpu {

struct Field {
  int index = 0;  // counted from the low end
  int bits = 0;
  bool is_signed = false;
};

// Splits each word into parts of `part_bits`, and replaces every part by that field of it,
// extended.
Lanes extract_fields(Lanes words, Field field, int part_bits);

// Sets a field, which is zero so far, to the low bits of an integer.
Lanes insert_field(const std::optional<Lanes>& words, Lanes value, Field field);

// The same bits, as lanes of another size.
Lanes reinterpret(Lanes x, llvm::Type* element);

}  // namespace quickmatch::cpu
