// Concat and Pad: strided copies into parts of the result.
#include <array>
#include <cstring>

#include "backends/cpu/kernels.h"
#include "backends/cpu/tiled_loop.h"

namespace onnxfit::cpu {
namespace {

class PlacementKernel final : public Kernel {
 public:
  PlacementKernel(const KernelSpec& spec, int threads) : resultSlot_(spec.resultSlot()) {
    const Node& node = spec.node;
    const TensorType& type = node.types[0];
    Ints strides = spec.strides[resultSlot_];
    int64_t offset = 0;
    if (node.op == Op::Pad) {
      clearedBytes_ = type.bytes();
      offset = dot(node.attributes.ints("start"), strides);
      for (size_t axis = 0; axis < strides.size(); ++axis) strides[axis] *= node.attributes.ints("step")[axis];
    }
    for (size_t slot = 0; slot < node.operands.size(); ++slot) {
      const Value part = node.operands[slot];
      if (part.size() == 0) continue;
      parts_.push_back({slot, offset * byteSize(type.dtype),
                        TiledLoop(TileProgram(type.dtype), part.shape(), {spec.strides[slot], strides}, threads)});
      scratchBytes_ = std::max(scratchBytes_, parts_.back().copy.scratchBytes());
      if (node.op == Op::Concat)
        offset += part.dim(node.attributes.integer("axis")) * strides[node.attributes.integer("axis")];
    }
  }

  int64_t scratchBytes() const override { return scratchBytes_; }

  void run(const KernelArguments& arguments) override {
    std::byte* result = arguments.tensors[resultSlot_];
    std::memset(result, 0, clearedBytes_);
    for (const Part& part : parts_) {
      const std::array streams = {arguments.tensors[part.slot], result + part.byteOffset};
      part.copy.run(streams.data(), arguments.scratch);
    }
  }

 private:
  struct Part {
    size_t slot;
    int64_t byteOffset;
    TiledLoop copy;
  };

  size_t resultSlot_;
  int64_t clearedBytes_ = 0;
  int64_t scratchBytes_ = 0;
  std::vector<Part> parts_;
};

bool accepts(const Node& node) { return node.op == Op::Concat || node.op == Op::Pad; }

}  // namespace

const KernelFamily kMovementKernels = {accepts, makeKernel<PlacementKernel>};

}  // namespace onnxfit::cpu
