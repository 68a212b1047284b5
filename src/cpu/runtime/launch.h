// A scheduled kernel, ready to run: its machine code, its frames, and the walk over its grid.
#pragma once

#include <llvm/ADT/SmallVector.h>

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "cpu/codegen/frame.h"
#include "cpu/ir/program.h"
#include "cpu/jit/jit.h"
#include "cpu/runtime/run_state.h"

namespace quickmatch::cpu {

class Launch {
 public:
  // `code` has an entry for each stage, and must outlive this object.
  Launch(const Kernel& kernel, const Program& program, std::span<const MachineCodeRef> code,
         const Tuning& tuning);

  // Some consecutive tasks, and how many threads share them out.
  struct Part {
    const Launch* launch;
    int64_t first;
    int64_t end;
    int threads;

    int64_t start_of(int thread) const { return first + (end - first) * thread / threads; }
    bool is_last() const { return end == launch->tasks_; }
  };
  static constexpr int64_t kMaxTasksPerShare = 1 << 23;
  // As many tasks from `first` on as take a moment, on at most `threads`.
  Part part_from(int64_t first, int threads) const;
  class Worker;

  int64_t workspace_bytes() const;
  int64_t footprint() const;
  double cycles() const { return cycles_; }
  bool joins_previous() const { return joins_previous_; }
  int first_thread() const { return first_thread_; }

 private:
  struct Binding {  // an address in a frame
    int word;
    ArrayId array;  // or kNone for scratch
  };
  struct Range {  // an axis that the grid tiles
    int word;
    int grid_axis;
    int64_t extent;
    Halo halo;
  };
  struct Rebase {  // scratch holds a tile at a time, so its base address moves back as the tile
                   // advances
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

  std::vector<int64_t> frames_;
  std::vector<Binding> bindings_;
  std::vector<Stage> stages_;
  llvm::SmallVector<std::pair<int64_t, int64_t>, 1> zeroed_;  // offset and size in the scratch
  std::optional<Range> halo_range_;
  Prefetch prefetch_;
  int64_t prefetch_bytes_ = 0;  // to its array's end, past which pages may be unmapped and slow
  Dims extents_;
  Dims tile_;
  Dims counts_;
  int64_t tasks_;
  int64_t ranges_per_task_ = 1;
  int64_t scratch_bytes_;
  double cycles_;
  int max_threads_;
  int first_thread_;
  bool joins_previous_;
};

// One thread's copy of the frames, and its position in the grid.
class Launch::Worker {
 public:
  Worker(const Launch& launch, const RunState& run, int thread);

  void run_task(int64_t task);

 private:
  std::pair<int64_t, int64_t> wanted(const Range& range) const;
  bool needs_zeros() const;
  void run_tile(int64_t task, int64_t ordinal);
  void run_stage(const Stage& stage);

  const Launch& launch_;
  char* scratch_;
  int64_t* frames_;
  int64_t prefetch_ = 0;
  Dims position_;
  std::vector<double>* stage_seconds_;
  bool has_started_ = false;
};

}  // namespace quickmatch::cpu
