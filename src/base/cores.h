// The processor cores that this process may use.
#pragma once

#include <vector>

namespace onnxfit {

/// The cores that the affinity mask and the cgroup's CPU quota leave to this process.
int usableCores();
/// The machine's cores, as far as the cgroup's CPU quota pays for them, whatever the affinity mask is.
int machineCores();

/// The cores in the calling thread's affinity mask. Those of one socket stand together, and so do hyperthreads.
std::vector<int> allowedCores();

/// Confines the calling thread and its workers to some cores, and frees them again. An empty list does nothing.
class AffinityScope {
 public:
  explicit AffinityScope(const std::vector<int>& cores);
  AffinityScope(const AffinityScope&) = delete;
  AffinityScope& operator=(const AffinityScope&) = delete;
  ~AffinityScope();

 private:
  std::vector<int> previous_;
};

/// Ends the threads that work for the calling thread, ours and OpenMP's. Its next tasks make new ones.
void endWorkerThreads();

}  // namespace onnxfit
