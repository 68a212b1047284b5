#include "cpu/runtime/profile.h"

#include <unistd.h>

#include <atomic>
#include <bit>
#include <cmath>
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

void Profile::record(std::span<const Times> times) {
  const std::scoped_lock lock(mutex_);
  const std::span<Times> shortest = std::span(shortest_).last(times.size());
  for (size_t step = 0; step < times.size(); ++step) {
    if (runs_ == 0 || times[step].seconds < shortest[step].seconds) shortest[step] = times[step];
  }
  if (std::has_single_bit(++runs_)) write();
}

void Profile::write() const {
  std::ofstream file(path_);
  file << runs_ << " runs\n";
  for (size_t step = 0; step < steps_.size(); ++step) {
    const auto& [seconds, stage_seconds] = shortest_[step];
    file << "\nstep " << step << ": " << seconds * 1e6 << " us";
    if (stage_seconds.size() > 1) {
      file << ", by nest";
      for (const double stage : stage_seconds) file << ' ' << std::lround(stage * 1e6);
    }
    file << '\n' << steps_[step];
  }
}

}  // namespace quickmatch::cpu
