#include "pjrt/text/writers.h"

#include <algorithm>
#include <bit>
#include <charconv>
#include <cmath>
#include <cstdio>

#include "support/errors.h"

namespace quickmatch::pjrt {
namespace {

template <typename Number>
std::string shortest(Number value) {
  char digits[32];
  return {digits, std::to_chars(std::begin(digits), std::end(digits), value).ptr};
}

}  // namespace

std::string sharding_text(const Sharding& sharding) {
  if (!sharding.is_split()) return "{replicated}";
  Dims tiles = sharding.tiles;
  if (sharding.replicas() > 1) tiles.push_back(sharding.replicas());
  return join_text("{devices=[", listed(tiles, ","), ']', listed(sharding.devices, ","),
                   sharding.replicas() > 1 ? " last_tile_dim_replicate}" : "}");
}

std::string integer_array(DimsRef numbers) {
  return join_text("array<i64", numbers.empty() ? "" : ": ", listed(numbers), '>');
}

std::string literal(DType dtype, int64_t word) {
  if (dtype == DType::Bool) return word != 0 ? "true" : "false";
  if (dtype == DType::U64) return shortest(static_cast<uint64_t>(word));
  if (is_integer(dtype)) return shortest(word);
  const auto value = std::bit_cast<double>(word);
  if (std::isnan(value)) return "nan";
  if (std::isinf(value)) return value < 0 ? "-inf" : "inf";
  // Both parsers read a double and then round it, which for a few floats needs more digits.
  std::string text = shortest(static_cast<float>(value));
  double read = 0;
  std::from_chars(text.data(), text.data() + text.size(), read);
  if (dtype == DType::F64 || static_cast<float>(read) != value) text = shortest(value);
  if (text.find('.') == std::string::npos) text.insert(std::min(text.find('e'), text.size()), ".0");
  return text;
}

std::string_view direction_of(Op comparison) {
  constexpr std::string_view kDirections[] = {"EQ", "NE", "LT", "LE"};
  return kDirections[static_cast<int>(comparison) - static_cast<int>(Op::Eq)];
}

std::string_view fft_type(FftKind kind) {
  constexpr std::string_view kNames[] = {"FFT", "IFFT", "RFFT", "IRFFT"};
  return kNames[static_cast<int>(kind)];
}

std::string string_literal(std::string_view text, const char* escape) {
  std::string result = "\"";
  for (const unsigned char byte : text) {
    char spelled[8] = {static_cast<char>(byte)};
    const bool is_plain = byte >= ' ' && byte <= '~' && byte != '"' && byte != '\\';
    if (!is_plain) std::snprintf(spelled, sizeof spelled, escape, byte);
    result += spelled;
  }
  return result + '"';
}

Indexing::Indexing(const Type& x, const Type& indices)
    : index_dim(indices.rank() - 1),
      indexed(counting(0, indices.shape.back())),
      window(counting(index_dim, index_dim + x.rank() - std::ssize(indexed))),
      slice_sizes(x.shape) {
  std::fill_n(slice_sizes.begin(), indexed.size(), 1);
}

}  // namespace quickmatch::pjrt
