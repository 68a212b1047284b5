// Prepacked arrays at run time: each is made on its first use, and then cached with the buffer that
// it comes from.
#pragma once

#include <string>
#include <vector>

#include "cpu/runtime/launch.h"
#include "cpu/runtime/run_state.h"

namespace quickmatch::cpu {

class Prepacker {
 public:
  Prepacker() = default;
  // `launches` are those of the program's first steps, which make all of its Prepacked arrays.
  Prepacker(const Program& program, std::vector<Launch> launches);

  // Gives the run every Prepacked array that the rest of the program reads.
  void bind(RunState& run) const;

 private:
  struct Sized {
    ArrayId id;
    int64_t bytes;
  };
  struct PackedForm {
    int32_t argument;
    // Describes the packing kernels fully, and nothing of the program around them, so that programs
    // for other shapes of input find the same array.
    std::string key;
    llvm::SmallVector<int, 1> launches;
    llvm::SmallVector<Sized, 1> arrays;  // the first is cached, and the rest are intermediates
  };

  static PackedForm form_of(ArrayId kept, const Program& program,
                            const std::vector<llvm::SmallVector<int, 1>>& writers);

  std::vector<Launch> launches_;
  std::vector<PackedForm> forms_;
};

}  // namespace quickmatch::cpu
