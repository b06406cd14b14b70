#include <nccl.h>

#include <cstring>

#include "backends/cuda/device.h"
#include "base/error.h"

namespace onnxfit::cuda {
namespace {

void check(ncclResult_t result) {
  if (result == ncclSuccess) return;
  fail("NCCL failed: {}. Each rank needs a GPU of its own, and NCCL_DEBUG=WARN says more.", ncclGetErrorString(result));
}

class NcclNetwork final : public Network {
 public:
  explicit NcclNetwork(Device& device) : device_(device) {}

  // Unlike ncclCommDestroy, this does not wait for ranks that may have failed. A finished run has nothing in flight.
  ~NcclNetwork() override {
    if (communicator_ != nullptr) ncclCommAbort(communicator_);
  }

  std::string newInvitation() override {
    ncclUniqueId id{};
    check(ncclGetUniqueId(&id));
    return {id.internal, sizeof id.internal};
  }

  void join(const std::string& invitation, int64_t rank, int64_t size) override {
    ncclUniqueId id{};
    invitation.copy(id.internal, sizeof id.internal);
    device_.enter(Stream::Network);
    check(ncclCommInitRank(&communicator_, static_cast<int>(size), id, static_cast<int>(rank)));
  }

  void exchange(std::span<const Message> messages) override {
    auto* stream = static_cast<cudaStream_t>(device_.enter(Stream::Network));
    check(ncclGroupStart());
    ncclResult_t result = ncclSuccess;
    for (const auto& [isSent, peer, address, bytes] : messages) {
      result = isSent ? ncclSend(address, bytes, ncclUint8, static_cast<int>(peer), communicator_, stream)
                      : ncclRecv(address, bytes, ncclUint8, static_cast<int>(peer), communicator_, stream);
      if (result != ncclSuccess) break;
    }
    const ncclResult_t ofGroup = ncclGroupEnd();
    check(result != ncclSuccess ? result : ofGroup);
  }

 private:
  Device& device_;
  ncclComm_t communicator_ = nullptr;
};

}  // namespace
}  // namespace onnxfit::cuda

onnxfit::cuda::Network* onnxfitOpenNetwork1(onnxfit::cuda::Device& device) {
  return new onnxfit::cuda::NcclNetwork(device);
}
