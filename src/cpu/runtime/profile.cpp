#include "cpu/runtime/profile.h"

#include <unistd.h>

#include <atomic>
#include <bit>
#include <fstream>

#include "support/errors.h"

namespace quickmatch::cpu {

Profile::Profile(const Program& program, const std::filesystem::path& directory) {
  static std::atomic<int> count = 0;
  path_ = directory / join_text("program-", getpid(), "-", count++, ".txt");
  for (const Step& step : program.steps) {
    if (kind_of(step) != Kernel::Kind::Undo) steps_.push_back(join_text(step));
  }
  shortest_.resize(steps_.size());
  write();
}

void Profile::record(std::span<const double> seconds) {
  const std::scoped_lock lock(mutex_);
  const std::span<double> shortest = std::span(shortest_).last(seconds.size());
  for (size_t step = 0; step < seconds.size(); ++step) {
    if (runs_ == 0 || seconds[step] < shortest[step]) shortest[step] = seconds[step];
  }
  if (std::has_single_bit(++runs_)) write();
}

void Profile::write() const {
  std::ofstream file(path_);
  file << runs_ << " runs\n";
  for (size_t step = 0; step < steps_.size(); ++step) {
    file << "\nstep " << step << ": " << shortest_[step] * 1e6 << " us\n" << steps_[step];
  }
}

}  // namespace quickmatch::cpu
