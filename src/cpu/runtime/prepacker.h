// Frozen arrays at run time: each is made the first time it is missed, and then kept with the
// buffer that it comes from.
#pragma once

#include <string>
#include <vector>

#include "cpu/runtime/launch.h"
#include "cpu/runtime/run_state.h"

namespace quickmatch::cpu {

class Freezer {
 public:
  Freezer() = default;
  // `launches` are those of the program's first steps, which make all of its Frozen arrays.
  Freezer(const Program& program, std::vector<Launch> launches);

  // Gives the run every Frozen array that the rest of the program reads.
  void thaw(RunState& run) const;

 private:
  struct Sized {
    ArrayId id;
    int64_t bytes;
  };
  struct Recipe {
    int32_t argument;
    // Says all that the kernels do, and nothing of the program around them, so that programs for
    // other shapes of input find the same array.
    std::string key;
    llvm::SmallVector<int, 1> launches;
    llvm::SmallVector<Sized, 1> arrays;  // the first is kept, and the rest lead up to it
  };

  static Recipe recipe_of(ArrayId kept, const Program& program,
                          const std::vector<llvm::SmallVector<int, 1>>& writers);

  std::vector<Launch> launches_;
  std::vector<Recipe> recipes_;
};

}  // namespace quickmatch::cpu
