#include "support/memory_limit.h"

#include <gtest/gtest.h>
#include <unistd.h>

#include <filesystem>
#include <fstream>
#include <map>

namespace quickmatch {
namespace {

int64_t limit_with(const std::map<std::string, std::string>& files) {
  const std::filesystem::path root = testing::TempDir() + "cgroups-" + std::to_string(getpid());
  for (const auto& [name, text] : files) {
    std::filesystem::create_directories((root / name).parent_path());
    std::ofstream(root / name) << text << '\n';
  }
  const int64_t limit = cgroup_memory_limit(root);
  std::filesystem::remove_all(root);
  return limit;
}

TEST(MemoryLimit, IsTheLeastOfAGroupsAndItsAncestors) {
  EXPECT_EQ(limit_with({{"proc/self/cgroup", "0::/pods/one/app"},
                        {"sys/fs/cgroup/pods/memory.max", "9000"},
                        {"sys/fs/cgroup/pods/one/memory.max", "4000"},
                        {"sys/fs/cgroup/pods/one/app/memory.max", "max"},
                        {"sys/fs/cgroup/pods/two/memory.max", "1000"}}),
            4000);
}

TEST(MemoryLimit, IsFoundAtTheTopInAContainer) {
  EXPECT_EQ(limit_with({{"proc/self/cgroup", "0::/"}, {"sys/fs/cgroup/memory.max", "512"}}), 512);
  EXPECT_EQ(limit_with({{"proc/self/cgroup", "5:cpu,cpuacct:/docker/a\n4:memory:/docker/a"},
                        {"sys/fs/cgroup/memory/memory.limit_in_bytes", "256"}}),
            256);
}

TEST(MemoryLimit, IsNoneWithoutOne) {
  EXPECT_EQ(limit_with({}), INT64_MAX);
  EXPECT_EQ(limit_with({{"proc/self/cgroup", "0::/"}, {"sys/fs/cgroup/memory.max", "max"}}),
            INT64_MAX);
}

}  // namespace
}  // namespace quickmatch
