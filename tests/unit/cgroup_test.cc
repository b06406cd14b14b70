#include "base/cgroup.h"

#include <gtest/gtest.h>

#include <cstdlib>
#include <filesystem>
#include <fstream>

namespace onnxfit::test {
namespace {

class Cgroup : public testing::Test {
 protected:
  void SetUp() override { ASSERT_NE(mkdtemp(root.data()), nullptr); }
  void TearDown() override { std::filesystem::remove_all(root); }

  void write(const std::string& name, const std::string& text) const {
    const std::filesystem::path path = root + "/" + name;
    std::filesystem::create_directories(path.parent_path());
    std::ofstream(path) << text << "\n";
  }

  std::string root = testing::TempDir() + "cgroup-XXXXXX";
};

TEST_F(Cgroup, TheTightestEnclosingQuotaCounts) {
  write("proc/self/cgroup", "0::/slice/job/task");
  write("sys/fs/cgroup/slice/job/task/cpu.max", "max 100000");
  EXPECT_EQ(cgroupCores(root), std::nullopt);
  write("sys/fs/cgroup/slice/job/cpu.max", "800000 100000");
  EXPECT_EQ(cgroupCores(root), 8);
  write("sys/fs/cgroup/slice/cpu.max", "250000 100000");
  write("sys/fs/cgroup/other/cpu.max", "100000 100000");
  EXPECT_EQ(cgroupCores(root), 3);
}

TEST_F(Cgroup, Version1GoesByTheCpuController) {
  write("proc/self/cgroup", "3:cpuset:/other\n2:cpu,cpuacct:/job\n0::/");
  for (const auto& [group, quota] : {std::pair("", "-1"), {"job/", "400000"}, {"other/", "100000"}}) {
    write(std::string("sys/fs/cgroup/cpu/") + group + "cpu.cfs_quota_us", quota);
    write(std::string("sys/fs/cgroup/cpu/") + group + "cpu.cfs_period_us", "100000");
  }
  EXPECT_EQ(cgroupCores(root), 4);
}

TEST_F(Cgroup, AContainerSeesItsOwnGroupAtTheTop) {
  write("proc/self/cgroup", "0::/containers/unseen");
  write("sys/fs/cgroup/cpu.max", "200000 100000");
  EXPECT_EQ(cgroupCores(root), 2);
}

}  // namespace
}  // namespace onnxfit::test
