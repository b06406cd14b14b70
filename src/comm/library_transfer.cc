#include "comm/library_transfer.h"

#include <algorithm>

namespace onnxfit {
namespace {

/// A stretch of a tensor, and its place in the packed buffer.
struct Stretch {
  size_t slot;
  int64_t offset;
  int64_t packedOffset;
  int64_t bytes;
  int64_t paddingBytes;  ///< Zeros follow it, where it is copied to.
};

/// The buffer has a block for each member, with that member's chunk of every tensor. An AllReduce's is one block.
class LibraryTransfer final : public Transfer {
 public:
  LibraryTransfer(const Node& node, Transport& transport) : buffers_(2 * node.operands.size() + 1) {
    const Collective collective = Collective::of(node);
    const int64_t blocks = node.op == Op::AllReduce ? 1 : collective.grouping.size;
    const int64_t self = collective.grouping.memberOf(transport.rank()) % blocks;
    const int64_t width = byteSize(node.types[0].dtype);
    const size_t tensors = node.operands.size();
    int64_t blockBytes = 0;
    for (size_t i = 0; i < tensors; ++i) blockBytes += ceilDiv(wholeType(node, i).size(), blocks) * width;
    int64_t place = 0;
    for (size_t i = 0; i < tensors; ++i) {
      const int64_t size = wholeType(node, i).size();
      const int64_t room = ceilDiv(size, blocks) * width;
      for (int64_t block = 0; block < blocks; ++block) {
        const auto [first, count] = chunkOf(size, blocks, block);
        const int64_t bytes = count * width;
        const int64_t packed = block * blockBytes + place;
        if (node.op != Op::AllGather || block == self)
          packing_.push_back({i, node.op == Op::AllGather ? 0 : first * width, packed, bytes, room - bytes});
        if (node.op != Op::ReduceScatter) {
          unpacking_.push_back({tensors + i, first * width, packed, bytes, 0});
        } else if (block == self) {
          unpacking_.push_back({tensors + i, 0, place, bytes, node.types[i].bytes() - bytes});
        }
      }
      place += room;
    }
    if (blockBytes > 0) call_ = transport.openCollective(collective, node.types[0].dtype, blockBytes / width);
  }

  bool isPossible() const { return call_ != nullptr; }
  void connect() override { call_->connect(); }

  void start(std::span<uint64_t> /*counts*/, std::byte* const* tensors, std::byte* staging) override {
    std::copy_n(tensors, buffers_.size() - 1, buffers_.begin());
    buffers_.back() = staging;
    for (const Stretch& each : packing_) move(each, buffers_[each.slot] + each.offset, staging + each.packedOffset);
    call_->post(staging);
    isDone_ = false;
  }

  void advance() override {
    if (isDone_ || !call_->isDone()) return;
    for (const Stretch& each : unpacking_)
      move(each, buffers_.back() + each.packedOffset, buffers_[each.slot] + each.offset);
    isDone_ = true;
  }

  bool isDone() const override { return isDone_; }

 private:
  static void move(const Stretch& stretch, const std::byte* from, std::byte* to) {
    std::fill_n(std::copy_n(from, stretch.bytes, to), stretch.paddingBytes, std::byte{0});
  }

  std::vector<Stretch> packing_;
  std::vector<Stretch> unpacking_;
  std::vector<std::byte*> buffers_;  // The operands, the results, and the staging memory.
  std::unique_ptr<LibraryCollective> call_;
  bool isDone_ = true;
};

}  // namespace

std::unique_ptr<Transfer> makeLibraryTransfer(const Node& node, Transport& transport) {
  auto transfer = std::make_unique<LibraryTransfer>(node, transport);
  return transfer->isPossible() ? std::move(transfer) : nullptr;
}

}  // namespace onnxfit
