#pragma once

#include <map>

#include "backends/cuda/device.h"

namespace onnxfit::cuda {

/// Compiles each distinct kernel once. The binaries are kept in $XDG_CACHE_HOME/onnxfit for later processes.
class KernelCache {
 public:
  explicit KernelCache(Device& device) : device_(device) {}

  /// The kernel with this text, in which a @ stands for its name. It is usable after the next `compileNew`.
  const Function* request(const std::string& text);
  /// Compiles all new kernels as one source, because each call of the compiler has a fixed cost.
  void compileNew();

 private:
  std::string binaryOf(const std::string& source);

  Device& device_;
  std::map<std::string, Function> functions_;
  std::map<std::string, Function*> missing_;
};

}  // namespace onnxfit::cuda
