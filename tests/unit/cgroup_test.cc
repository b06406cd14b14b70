#include "base/linux/cgroup.h"

#include <gtest/gtest.h>

#include <cstdlib>
#include <filesystem>
#include <fstream>

#include "base/linux/memory_pools.h"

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

  /// Without those of the process that runs the test.
  std::vector<int64_t> freeBytes() const {
    std::vector<int64_t> amounts;
    for (const MemoryPool& pool : memoryPoolsUnder(root)) {
      if (!pool.countsUnusedPages) amounts.push_back(pool.freeBytes);
    }
    return amounts;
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

TEST_F(Cgroup, FreeMemoryIncludesFilesPagesAndTheSwapThatIsAllowed) {
  write("proc/meminfo", "MemFree: 1 kB\nMemAvailable:   100 kB\nSwapFree:  2 kB");
  write("proc/self/cgroup", "4:memory:/old\n0::/job/task");
  write("sys/fs/cgroup/memory/memory.limit_in_bytes", "9223372036854771712");
  write("sys/fs/cgroup/job/task/memory.max", "max");
  EXPECT_EQ(freeBytes(), std::vector<int64_t>{102 * 1024});

  write("sys/fs/cgroup/memory/old/memory.limit_in_bytes", "5000");
  write("sys/fs/cgroup/memory/old/memory.stat", "rss 1\ntotal_cache 3000\ntotal_rss 400\ntotal_shmem 30");
  write("sys/fs/cgroup/job/memory.max", "9000");
  write("sys/fs/cgroup/job/memory.stat", "anon 1000\nfile 7000\nshmem 200\nanon_thp 5");
  EXPECT_EQ(freeBytes(), (std::vector<int64_t>{102 * 1024, 4570 + 2048, 7800 + 2048}));
  write("sys/fs/cgroup/memory/old/memory.memsw.limit_in_bytes", "5100");
  write("sys/fs/cgroup/job/memory.swap.max", "0");
  EXPECT_EQ(freeBytes(), (std::vector<int64_t>{102 * 1024, 4670, 7800}));
}

}  // namespace
}  // namespace onnxfit::test
