#include "base/cores.h"

#include <fmt/core.h>
#include <omp.h>
#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <fstream>

#include "base/cgroup.h"

namespace onnxfit {
namespace {

int withinQuota(int64_t cores) { return static_cast<int>(std::min(cores, cgroupCores().value_or(cores))); }

/// The cores in the calling thread's affinity mask, or none if the system does not tell.
std::vector<int> readMask() {
  cpu_set_t mask;
  std::vector<int> cores;
  if (sched_getaffinity(0, sizeof(mask), &mask) != 0) return cores;
  for (int core = 0; core < CPU_SETSIZE; ++core) {
    if (CPU_ISSET(core, &mask)) cores.push_back(core);
  }
  return cores;
}

/// Only speed depends on the mask, so a refusal is no error.
void writeMask(const std::vector<int>& cores) {
  if (cores.empty()) return;
  cpu_set_t mask;
  CPU_ZERO(&mask);
  for (int core : cores) CPU_SET(core, &mask);
  sched_setaffinity(0, sizeof(mask), &mask);
  endWorkerThreads();  // They keep the mask that they started with.
}

int topologyNumber(int core, std::string_view name) {
  int number = 0;
  std::ifstream(fmt::format("/sys/devices/system/cpu/cpu{}/topology/{}", core, name)) >> number;
  return number;
}

}  // namespace

void endWorkerThreads() { omp_pause_resource_all(omp_pause_soft); }

int usableCores() { return withinQuota(omp_get_num_procs()); }

int machineCores() { return withinQuota(std::max<int64_t>(sysconf(_SC_NPROCESSORS_ONLN), 1)); }

std::vector<int> allowedCores() {
  std::vector<int> cores = readMask();
  std::vector<std::array<int, 3>> places;
  places.reserve(cores.size());
  for (int core : cores) {
    places.push_back({topologyNumber(core, "physical_package_id"), topologyNumber(core, "core_id"), core});
  }
  std::ranges::sort(places);
  std::ranges::transform(places, cores.begin(), [](const auto& place) { return place.back(); });
  return cores;
}

AffinityScope::AffinityScope(const std::vector<int>& cores) {
  if (!cores.empty()) previous_ = readMask();
  writeMask(cores);
}

AffinityScope::~AffinityScope() { writeMask(previous_); }

}  // namespace onnxfit
