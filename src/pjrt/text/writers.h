// Writes a Function as HLO or StableHLO text, and has the helpers that both writers use.
#pragma once

#include <concepts>
#include <sstream>
#include <string>

#include "pjrt/text/function.h"

namespace quickmatch::pjrt {

std::string write_hlo(const Function& main);
std::string write_stablehlo(const Function& main);

// How a module's parameters and results lie on several devices. The compiler chooses for a result
// that has no sharding.
struct Partitioning {
  int devices = 1;
  std::vector<Sharding> parameters, results;
};
std::string write_stablehlo(const Function& main, const Partitioning& partitioning);

// In XLA's notation, such as {devices=[2,1,2]0,1,2,3 last_tile_dim_replicate}.
std::string sharding_text(const Sharding& sharding);

// Formats each item with `show`, and joins them with `separator`.
template <typename Items, std::invocable<typename Items::value_type> Show>
std::string listed(const Items& items, Show show, std::string_view separator = ", ") {
  std::ostringstream text;
  for (std::string_view before; const auto& item : items) {
    text << before << show(item);
    before = separator;
  }
  return text.str();
}

inline std::string listed(DimsRef numbers, std::string_view separator = ", ") {
  return listed(numbers, [](int64_t number) { return number; }, separator);
}

// MLIR's array<i64: 1, 2>.
std::string integer_array(DimsRef numbers);

// A Constant's value, in the fewest digits that round-trip. A float has a point, or is inf, -inf or
// nan.
std::string literal(DType dtype, int64_t word);

// EQ, NE, LT or LE.
std::string_view direction_of(Op comparison);

// FFT, IFFT, RFFT or IRFFT.
std::string_view fft_type(FftKind kind);

// A string literal, in which special bytes are written with the printf format `escape`.
std::string string_literal(std::string_view text, const char* escape);

// The dimension numbers of a Gather or a Scatter.
struct Indexing {
  Indexing(const Type& x, const Type& indices);

  int64_t index_dim;  // of the indices
  Dims indexed;       // of x
  Dims window;        // of what is picked
  Dims slice_sizes;
};

}  // namespace quickmatch::pjrt
