#include "backends/cpu/fenced.h"

#include <algorithm>
#include <cstring>
#include <new>

#include "backends/cpu/kernels.h"

namespace onnxfit::cpu {
namespace {

DeviceMemory heapBlock(int64_t bytes) {
  constexpr std::align_val_t kAligned{kAlignment};
  return {new (kAligned) std::byte[bytes], [](std::byte* block) { operator delete[](block, kAligned); }};
}

/// The bytes that a tensor spans, counted from its first element.
struct Reach {
  Reach(const TensorType& type, const Ints& strides) {
    if (type.size() == 0) return;
    end = byteSize(type.dtype);
    for (int64_t axis = 0; axis < type.rank(); ++axis) {
      (strides[axis] < 0 ? begin : end) += (type.shape[axis] - 1) * strides[axis] * byteSize(type.dtype);
    }
  }

  int64_t begin = 0;
  int64_t end = 0;
};

class FencedKernel final : public Kernel {
 public:
  FencedKernel(std::unique_ptr<Kernel> kernel, const KernelSpec& spec)
      : kernel_(std::move(kernel)), firstResult_(spec.resultSlot()) {
    const auto packing = familyOf(spec.node)->packing;
    for (const Values& values : {spec.node.operands, spec.node.results()}) {
      for (Value value : values) {
        // A packed tensor has no gaps, and its strides are those of its blocks.
        const size_t slot = reaches_.size();
        const bool isPacked = packing != nullptr && packing(spec.node, slot);
        reaches_.emplace_back(value.type(), isPacked ? rowMajorStrides(value.shape()) : spec.strides[slot]);
      }
    }
  }

  int64_t scratchBytes() const override { return kernel_->scratchBytes(); }

  void run(const KernelArguments& arguments) override {
    std::vector<Stretch> stretches = stretchesOf(arguments);
    std::vector<std::byte*> tensors(reaches_.size());
    for (auto& [begin, end, slots, copy] : stretches) {
      const auto misalignment = static_cast<int64_t>(reinterpret_cast<uintptr_t>(begin) % kAlignment);
      const DeviceMemory block = heapBlock(misalignment + (end - begin));
      copy = DeviceMemory(block, block.get() + misalignment);
      std::memcpy(copy.get(), begin, end - begin);
      for (const size_t slot : slots) tensors[slot] = copy.get() + (arguments.tensors[slot] - begin);
    }
    const DeviceMemory scratch = heapBlock(scratchBytes());
    std::memset(scratch.get(), 0xff, scratchBytes());
    kernel_->run({tensors.data(), scratch.get()});
    for (const auto& [begin, end, slots, copy] : stretches) {
      if (std::ranges::max(slots) >= firstResult_) std::memcpy(begin, copy.get(), end - begin);
    }
  }

 private:
  /// Tensors that overlap must do so in their copy too.
  struct Stretch {
    std::byte* begin;
    std::byte* end;
    std::vector<size_t> slots;
    DeviceMemory copy;
  };

  std::vector<Stretch> stretchesOf(const KernelArguments& arguments) const {
    const auto beginOf = [&](int64_t slot) { return arguments.tensors[slot] + reaches_[slot].begin; };
    Ints slots = range(0, std::ssize(reaches_));
    std::ranges::sort(slots, {}, beginOf);
    std::vector<Stretch> stretches;
    for (const int64_t slot : slots) {
      std::byte* const begin = beginOf(slot);
      if (stretches.empty() || begin >= stretches.back().end) stretches.push_back({begin, begin});
      stretches.back().end = std::max(stretches.back().end, arguments.tensors[slot] + reaches_[slot].end);
      stretches.back().slots.push_back(slot);
    }
    return stretches;
  }

  std::unique_ptr<Kernel> kernel_;
  size_t firstResult_;
  std::vector<Reach> reaches_;
};

}  // namespace

std::unique_ptr<Kernel> fenced(std::unique_ptr<Kernel> kernel, const KernelSpec& spec) {
  return std::make_unique<FencedKernel>(std::move(kernel), spec);
}

}  // namespace onnxfit::cpu
