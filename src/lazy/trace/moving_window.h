// A window whose offset is known only at run time, as in `log[step] = loss`. It is a gather or a
// scatter of runs of the array's elements, which are as long as the strides allow.
#pragma once

#include "ir/builder.h"

namespace quickmatch::lazy {

// A window's axes from the outermost in memory to the innermost. Unit axes stay where they are.
Dims memory_order(const Window& window);

class MovingWindow {
 public:
  // `window` has the offset that it has now, and `offset`, an i64[], gives that of each run.
  MovingWindow(const Window& window, int64_t array_elements, Value offset);

  // Every offset must be a multiple of this.
  int64_t run_length() const { return run_length_; }

  Value read(Value array) const;
  Value written(Value array, Value part) const;

 private:
  Dims order_;
  Dims ordered_shape_;
  Dims shape_of_runs_;
  int64_t run_length_ = 1;
  Value runs_;  // their numbers in the array
};

}  // namespace quickmatch::lazy
