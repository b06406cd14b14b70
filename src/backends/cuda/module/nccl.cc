#include <nccl.h>

#include <cstring>
#include <map>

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
    for (const auto& [key, group] : groups_) ncclCommAbort(group);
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
    rank_ = rank;
    device_.enter(Stream::Network);
    check(ncclCommInitRank(&communicator_, static_cast<int>(size), id, static_cast<int>(rank)));
  }

  void exchange(std::span<const Message> messages) override {
    inOneGroup(messages, [&](const Message& each, cudaStream_t stream) {
      const auto peer = static_cast<int>(each.peer);
      return each.isSent ? ncclSend(each.address, each.bytes, ncclUint8, peer, communicator_, stream)
                         : ncclRecv(each.address, each.bytes, ncclUint8, peer, communicator_, stream);
    });
  }

  void split(const Grouping& grouping) override {
    if (grouping.size == grouping.replicas || groups_.contains(grouping)) return;
    device_.enter(Stream::Network);
    ncclComm_t group = nullptr;
    check(ncclCommSplit(communicator_, static_cast<int>(grouping.peerOf(rank_, 0)),
                        static_cast<int>(grouping.memberOf(rank_)), &group, nullptr));
    groups_[grouping] = group;
  }

  void run(const Collective& collective, DType dtype, std::span<const Call> calls) override {
    const Grouping& grouping = collective.grouping;
    ncclComm_t group = grouping.size == grouping.replicas ? communicator_ : groups_.at(grouping);
    const bool isLong = byteSize(dtype) == 8;
    const ncclDataType_t type = isFloat(dtype) ? (isLong ? ncclFloat64 : ncclFloat32) : isLong ? ncclInt64 : ncclInt32;
    inOneGroup(calls, [&](const Call& each, cudaStream_t stream) {
      switch (collective.op) {
        case Op::AllReduce: return ncclAllReduce(each.from, each.to, each.count, type, ncclSum, group, stream);
        case Op::ReduceScatter: return ncclReduceScatter(each.from, each.to, each.count, type, ncclSum, group, stream);
        default: return ncclAllGather(each.from, each.to, each.count * byteSize(dtype), ncclUint8, group, stream);
      }
    });
  }

 private:
  template <class Item, class Post>
  void inOneGroup(std::span<const Item> items, const Post& post) {
    auto* stream = static_cast<cudaStream_t>(device_.enter(Stream::Network));
    check(ncclGroupStart());
    ncclResult_t result = ncclSuccess;
    for (size_t i = 0; i < items.size() && result == ncclSuccess; ++i) result = post(items[i], stream);
    const ncclResult_t ofGroup = ncclGroupEnd();
    check(result != ncclSuccess ? result : ofGroup);
  }

  Device& device_;
  int64_t rank_ = 0;
  ncclComm_t communicator_ = nullptr;
  std::map<Grouping, ncclComm_t> groups_;
};

}  // namespace
}  // namespace onnxfit::cuda

onnxfit::cuda::Network* onnxfitOpenNetwork2(onnxfit::cuda::Device& device) {
  return new onnxfit::cuda::NcclNetwork(device);
}
