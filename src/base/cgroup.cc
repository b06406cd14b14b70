#include "base/cgroup.h"

#include <algorithm>
#include <filesystem>
#include <fstream>

#include "base/shape.h"

namespace onnxfit {
namespace {

using Path = std::filesystem::path;

std::optional<int64_t> quotaOf(const Path& group) {
  int64_t quota = 0;
  int64_t period = 0;
  if (!(std::ifstream(group / "cpu.max") >> quota >> period)) {
    std::ifstream(group / "cpu.cfs_quota_us") >> quota;
    std::ifstream(group / "cpu.cfs_period_us") >> period;
  }
  return quota > 0 && period > 0 ? std::optional(ceilDiv(quota, period)) : std::nullopt;
}

/// The folders of this process's groups and their ancestors. A container may see only the topmost, which is its own.
std::vector<Path> enclosingGroups(const Path& root) {
  const Path unified = root / "sys/fs/cgroup";
  const Path legacy = unified / "cpu";
  std::vector<Path> groups = {unified, legacy};
  std::ifstream memberships(root / "proc/self/cgroup");
  std::string id;
  std::string controllers;
  std::string path;
  while (getline(memberships, id, ':') && getline(memberships, controllers, ':') && getline(memberships, path)) {
    if (!controllers.empty() && ("," + controllers + ",").find(",cpu,") == std::string::npos) continue;
    Path group = controllers.empty() ? unified : legacy;
    for (const Path& name : Path(path).relative_path()) groups.push_back(group /= name);
  }
  return groups;
}

}  // namespace

std::optional<int64_t> cgroupCores(const std::string& root) {
  std::optional<int64_t> tightest;
  for (const Path& group : enclosingGroups(root)) {
    if (const std::optional<int64_t> quota = quotaOf(group)) tightest = std::min(*quota, tightest.value_or(*quota));
  }
  return tightest;
}

}  // namespace onnxfit
