// The dump of a program: its steps, each with the shortest time that it has taken.
#pragma once

#include <filesystem>
#include <mutex>
#include <span>
#include <string>
#include <vector>

#include "cpu/ir/program.h"

namespace quickmatch::cpu {

class Profile {
 public:
  // Writes a new file in `directory`.
  Profile(const Program& program, const std::filesystem::path& directory);

  struct Times {
    double seconds = 0;
    std::vector<double> stage_seconds;  // on the first thread
  };
  // What the program's last steps took in one run. The file is brought up to date after the first,
  // second, fourth, eighth... run.
  void record(std::span<const Times> times);

 private:
  void write() const;

  std::filesystem::path path_;
  std::vector<std::string> steps_;
  std::vector<Times> shortest_;
  uint64_t runs_ = 0;
  std::mutex mutex_;
};

}  // namespace quickmatch::cpu
