// The contract between a nest's machine code and its caller.
//
// Code is specialized on the nest's expressions, its schedule, and which strides are zero or one.
// Everything else is passed at run time in a frame, an array of 64-bit words, so a new shape rarely
// needs new code.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "cpu/ir/nest.h"

namespace quickmatch::cpu {

class FrameLayout {
 public:
  FrameLayout() = default;
  explicit FrameLayout(const Nest& nest)
      : rank_(nest.rank()), accesses_(static_cast<int>(nest.accesses.size())) {}

  static int is_last_range() { return 0; }  // see Store::is_partial
  static int prefetch_address() { return 1; }
  static int prefetch_step() { return 2; }
  static int column_run() {
    return 3;
  }  // how many columns a strip of rows takes before the next strip
  static int begin(int axis) { return 4 + 2 * axis; }
  static int end(int axis) { return 5 + 2 * axis; }
  int address(int access) const { return begin(rank_) + access; }  // of the point (0, 0, ...)
  int stride(int access, int axis) const { return address(accesses_) + access * rank_ + axis; }
  int constant(int ordinal) const { return stride(accesses_, 0) + ordinal; }

 private:
  int rank_ = 0;
  int accesses_ = 0;
};

// Whether the value is compiled into the code, and not read from the frame.
bool is_fixed_stride(const Nest& nest, const Access& access, int axis);
bool is_fixed_constant(const Nest& nest, const Expr& constant);
bool is_fixed_address(const Nest& nest, const Access& access);  // that of an iota from zero

// Equal for two nests exactly when one's code serves the other.
std::string code_key(const Nest& nest);

// Appends the frame that runs the whole nest, if each array started at address zero.
void append_frame(const Nest& nest, std::vector<int64_t>& words);

}  // namespace quickmatch::cpu
