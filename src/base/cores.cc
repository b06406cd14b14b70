#include "base/cores.h"

#include <algorithm>
#include <thread>

#include "base/system.h"
#include "base/workers.h"

#ifdef _OPENMP
#include <omp.h>
#endif

namespace onnxfit {
namespace {

int withinQuota(int64_t cores) { return static_cast<int>(std::min(cores, coreQuota().value_or(cores))); }

void confineTo(const std::vector<int>& cores) {
  if (cores.empty()) return;
  setAffinity(cores);
  endWorkerThreads();  // They keep the mask that they started with.
}

}  // namespace

void endWorkerThreads() {
  endWorkers();
#ifdef _OPENMP
  omp_pause_resource_all(omp_pause_soft);
#endif
}

int usableCores() {
  const std::vector<int> cores = affinity();
  return cores.empty() ? machineCores() : withinQuota(std::ssize(cores));
}

int machineCores() { return withinQuota(std::max(std::thread::hardware_concurrency(), 1U)); }

std::vector<int> allowedCores() {
  std::vector<std::pair<std::pair<int, int>, int>> places;
  std::vector<int> cores = affinity();
  places.reserve(cores.size());
  for (const int core : cores) places.emplace_back(placeOfCore(core), core);
  std::ranges::sort(places);
  std::ranges::transform(places, cores.begin(), [](const auto& place) { return place.second; });
  return cores;
}

AffinityScope::AffinityScope(const std::vector<int>& cores) {
  if (!cores.empty()) previous_ = affinity();
  confineTo(cores);
}

AffinityScope::~AffinityScope() { confineTo(previous_); }

}  // namespace onnxfit
