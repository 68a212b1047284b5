#include "cpu/codegen/words.h"

#include "cpu/target/dot_instructions.h"

namespace quickmatch::cpu {

Lanes reinterpret(Lanes x, llvm::Type* element) {
  const auto count = x.type()->getPrimitiveSizeInBits() / element->getScalarSizeInBits();
  llvm::Type* type = count == 1 ? element : llvm::FixedVectorType::get(element, count);
  return x.with(x.builder().CreateBitCast(x.value(), type));
}

Lanes extract_fields(Lanes words, Field field, int part_bits) {
  if (field.bits == part_bits) return words;
  const int low = field.index * field.bits;
  const auto parts_of = [&](Lanes x) { return reinterpret(x, x.builder().getIntNTy(part_bits)); };
  const auto masked = [&] {
    return parts_of(words.shifted_right_with_zeros(low)) & ((1 << field.bits) - 1);
  };
  const Lanes parts = [&] {
    if (!field.is_signed) return masked();
    // x86 cannot shift bytes, but flipping the sign bit and subtracting it extends the sign too.
    const int sign = 1 << (field.bits - 1);
    if (part_bits == 8 && words.target().is_x86()) return (masked() ^ sign) - sign;
    return (parts_of(words) << (part_bits - field.bits - low)) >> (part_bits - field.bits);
  }();
  return reinterpret(parts, words.builder().getInt32Ty());
}

Lanes insert_field(const std::optional<Lanes>& words, Lanes value, Field field) {
  if (field.bits < static_cast<int>(value.bits())) value = value & ((1 << field.bits) - 1);
  const Lanes placed = value.resized(kWordBits) << (field.index * field.bits);
  return words ? *words | placed : placed;
}

}  // namespace quickmatch::cpu
