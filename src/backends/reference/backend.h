#pragma once

#include "runtime/backend.h"

namespace onnxfit {

/// What the back ends that compute in host memory share.
class HostBackend : public Backend {
 public:
  DeviceMemory allocate(int64_t bytes) override;
  void upload(std::byte* to, Bytes from) override { copy(to, from.data(), std::ssize(from)); }
  void download(std::span<std::byte> to, const std::byte* from) override { copy(to.data(), from, std::ssize(to)); }
  void copy(std::byte* to, const std::byte* from, int64_t bytes) override;
  bool readsHostMemory() const override { return true; }
};

/// Runs one node on the scalar oracle, at any strides. Unlike other kernels, it allocates.
std::unique_ptr<Kernel> makeOracleKernel(const KernelSpec& spec);

/// Runs whole steps on the oracle, as they were imported: slow, and the standard for all other back ends.
std::unique_ptr<Backend> makeReferenceBackend();

}  // namespace onnxfit
