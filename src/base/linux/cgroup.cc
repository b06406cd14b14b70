#include "base/linux/cgroup.h"

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <sstream>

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

std::optional<int64_t> limitIn(const Path& file) {
  // Version 1 of cgroups writes a vast number where there is no limit.
  constexpr int64_t kNoLimit = int64_t{1} << 62;
  int64_t limit = 0;
  return std::ifstream(file) >> limit && limit < kNoLimit ? std::optional(limit) : std::nullopt;
}

std::optional<CgroupMemory> memoryOf(const Path& group) {
  const auto used = [&](const char* kind) { return numberAfter(kind, group / "memory.stat").value_or(0); };
  if (const auto limit = limitIn(group / "memory.max")) {
    return CgroupMemory{group, *limit - used("anon") - used("shmem"), limitIn(group / "memory.swap.max")};
  }
  const auto limit = limitIn(group / "memory.limit_in_bytes");
  if (!limit) return std::nullopt;
  const auto withSwap = limitIn(group / "memory.memsw.limit_in_bytes");
  return CgroupMemory{group, *limit - used("total_rss") - used("total_shmem"),
                      withSwap ? std::optional(*withSwap - *limit) : std::nullopt};
}

/// The folders of this process's groups and their ancestors. A container may see only the topmost, which is its own.
std::vector<Path> enclosingGroups(const Path& root, const std::string& controller) {
  const Path unified = root / "sys/fs/cgroup";
  const Path legacy = unified / controller;
  std::vector<Path> groups = {unified, legacy};
  std::ifstream memberships(root / "proc/self/cgroup");
  std::string id;
  std::string controllers;
  std::string path;
  while (getline(memberships, id, ':') && getline(memberships, controllers, ':') && getline(memberships, path)) {
    if (!controllers.empty() && ("," + controllers + ",").find("," + controller + ",") == std::string::npos) continue;
    Path group = controllers.empty() ? unified : legacy;
    for (const Path& name : Path(path).relative_path()) groups.push_back(group /= name);
  }
  return groups;
}

}  // namespace

std::optional<int64_t> numberAfter(std::string_view name, const std::string& path) {
  std::ifstream file(path);
  for (std::string line; std::getline(file, line);) {
    std::string first;
    int64_t number = 0;
    if (std::istringstream(line) >> first >> number && first == name) return number;
  }
  return std::nullopt;
}

std::optional<int64_t> cgroupCores(const std::string& root) {
  std::optional<int64_t> tightest;
  for (const Path& group : enclosingGroups(root, "cpu")) {
    if (const std::optional<int64_t> quota = quotaOf(group)) tightest = std::min(*quota, tightest.value_or(*quota));
  }
  return tightest;
}

std::vector<CgroupMemory> cgroupMemory(const std::string& root) {
  std::vector<CgroupMemory> limited;
  for (const Path& group : enclosingGroups(root, "memory")) {
    if (const std::optional<CgroupMemory> memory = memoryOf(group)) limited.push_back(*memory);
  }
  return limited;
}

}  // namespace onnxfit
