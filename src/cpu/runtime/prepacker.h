// Prepacked arrays at run time: each is made on its first use, and then cached with the buffer that
// it comes from.
#pragma once

#include <llvm/ADT/SmallVector.h>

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
  void bind(RunState& run, const std::function<void()>& poll) const;

 private:
  struct Sized {
    ArrayId id;
    int64_t bytes;
    int32_t argument = kNone;
  };
  struct PackedForm {
    int32_t argument;  // whose buffer caches it
    // Describes the packing kernels fully, and nothing of the program around them, so that programs
    // for other shapes of input find the same array.
    std::string key;
    llvm::SmallVector<int, 1> launches;
    llvm::SmallVector<Sized, 1> arrays;   // the first is cached, and the rest are intermediates
    llvm::SmallVector<Sized, 1> sources;  // the arguments that it is made from
    bool replaces_source = false;
    std::shared_ptr<const Nest> reversible;  // the copy, if that holds all of its source
  };

  static PackedForm form_of(ArrayId kept, const Program& program,
                            const std::vector<llvm::SmallVector<int, 1>>& writers);

  HostMemory pack(const PackedForm& form, RunState& run) const;
  static void keep(const PackedForm& form, HostBuffer& owner, const std::string& key,
                   HostMemory memory);

  std::vector<Launch> launches_;
  std::vector<PackedForm> forms_;
};

}  // namespace quickmatch::cpu
