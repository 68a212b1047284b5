#include "harness/snapshot.h"

#include <gtest/gtest.h>

#include <cstdlib>
#include <fstream>
#include <sstream>

namespace quickmatch::testing {

std::string read_source_file(const std::string& path) {
  std::ostringstream text;
  text << std::ifstream(SOURCE_ROOT "/" + path).rdbuf();
  return text.str();
}

void expect_snapshot(const std::string& path, const std::string& text) {
  if (std::getenv("UPDATE_SNAPSHOTS") != nullptr) std::ofstream(SOURCE_ROOT "/" + path) << text;
  EXPECT_EQ(read_source_file(path), text)
      << "If the change is meant, run with UPDATE_SNAPSHOTS=1 and commit " << path;
}

}  // namespace quickmatch::testing
