// A scheduled kernel, ready to run: its machine code, its frames, and the walk over its grid.
#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "cpu/backend.h"
#include "cpu/codegen/frame.h"
#include "cpu/ir/program.h"
#include "cpu/jit/jit.h"
#include "cpu/runtime/run_state.h"

namespace quickmatch::cpu {

class Launch {
 public:
  // `code` has an entry for each stage, and must outlive this object.
  Launch(const Kernel& kernel, const Program& program, std::span<const MachineCodeRef> code);

  void run(const RunState& run) const;

  int64_t workspace_bytes() const;
  int64_t footprint() const;
  double cycles() const { return cycles_; }

 private:
  struct Binding {  // an address in a frame
    int word;
    ArrayId array;  // or kNone for scratch
  };
  struct Range {  // an axis that the grid cuts
    int word;
    int grid_axis;
    int64_t extent;
    Overlap overlap;
  };
  struct Rebase {  // scratch holds a tile at a time, so its origin moves against the tile's
    int word;
    int grid_axis;
    int64_t stride;
  };
  struct Stage {
    void (*code)(const int64_t*);
    int frame;
    AxisSet grid_axes;
    ShortVector<Range, 3> ranges;
    ShortVector<Rebase, 4> rebases;
  };
  class Worker;

  std::vector<int64_t> frames_;
  std::vector<Binding> bindings_;
  std::vector<Stage> stages_;
  llvm::SmallVector<std::pair<int64_t, int64_t>, 1> zeroed_;  // offset and size in the scratch
  std::optional<Range> overlapping_;
  Lookahead lookahead_;
  int64_t lookahead_bytes_ = 0;  // to its array's end, past which pages may be unmapped and slow
  Dims extents_;
  Dims tile_;
  Dims counts_;
  int64_t tasks_ = 1;
  int64_t ranges_per_task_ = 1;
  int64_t scratch_bytes_;
  double cycles_;
};

}  // namespace quickmatch::cpu
