#pragma once

#include "backends/cuda/routine.h"

namespace onnxfit::cuda {

/// Hands routines to one stream. Those whose launches are joinable wait here for others that use none of their memory,
/// and then all launches of one kernel go as one. That is how many tensors' updates and norms share a launch.
class Launcher {
 public:
  Launcher(Device& device, Stream stream, std::byte* fault) : device_(device), stream_(stream), fault_(fault) {}

  /// What `run` needs for this routine.
  static int64_t scratchBytes(const Routine& routine);

  /// The routine and the list of addresses must last until the next `flush`.
  void run(const Routine& routine, const KernelArguments& arguments);
  void flush();

 private:
  struct Job {
    const Routine* routine;
    KernelArguments arguments;
  };

  static bool conflict(const Job& a, const Job& b);
  void launch(const std::vector<const Job*>& jobs, size_t step);

  Device& device_;
  Stream stream_;
  std::byte* fault_;
  std::vector<Job> waiting_;
};

std::byte* resolve(const Word& word, const KernelArguments& arguments);

}  // namespace onnxfit::cuda
