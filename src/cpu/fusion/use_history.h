// The last step to write and to read each array, for the passes that hoist nests to earlier steps.
#pragma once

#include <algorithm>
#include <vector>

#include "cpu/ir/program.h"

namespace quickmatch::cpu {

class UseHistory {
 public:
  struct Uses {
    int last_writer = kNone;  // positions in Program::steps
    int last_reader = kNone;
  };

  explicit UseHistory(const Program& program) : program_(program), uses_(program.arrays.size()) {}

  const Uses& operator[](ArrayId array) const { return uses_[array]; }

  template <typename NestOrStep>
  void record(const NestOrStep& user, int position) {
    for_each_use(user, [&](ArrayId array, bool is_write) {
      int& last = is_write ? uses_[array].last_writer : uses_[array].last_reader;
      last = std::max(last, position);
    });
    if (std::holds_alternative<HostStep>(program_.steps[position])) last_host_step_ = position;
  }

  // The first step that `nest` could join. An update of a donated argument also stays behind that
  // argument's other readers and behind all that can fail, or it could not be made in place.
  int earliest(const Nest& nest) const {
    int position = kNone;
    int64_t output_bytes = -1;
    for_each_use(nest, [&](ArrayId array, bool is_write) {
      if (!is_write || nest.overwrites) position = std::max(position, uses_[array].last_writer);
      if (is_write && program_.arrays[array].is_output) output_bytes = program_.arrays[array].bytes;
    });
    for_each_use(nest, [&](ArrayId array, bool /*is_write*/) {
      if (program_.arrays[array].is_donated && program_.arrays[array].bytes == output_bytes) {
        position = std::max({position, uses_[array].last_reader, last_host_step_});
      }
    });
    return position;
  }

 private:
  const Program& program_;
  std::vector<Uses> uses_;
  int last_host_step_ = kNone;
};

}  // namespace quickmatch::cpu
