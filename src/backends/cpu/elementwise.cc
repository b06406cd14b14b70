// Elementwise nodes, copies and float sums, alone or fused.
#include "backends/cpu/kernels.h"
#include "backends/cpu/tiled_loop.h"

namespace onnxfit::cpu {
namespace {

std::unique_ptr<Kernel> make(const KernelSpec& spec, int threads) {
  const Shape& shape = spec.node.operands[0].shape();
  std::vector<Ints> strides = spec.strides;
  for (size_t result = 0; result < spec.node.types.size(); ++result) {
    for (size_t axis = 0; axis < shape.size(); ++axis) {
      if (spec.node.types[result].shape[axis] != shape[axis]) strides[spec.resultSlot(result)][axis] = 0;
    }
  }
  const TiledLoop loop(TileProgram(spec), shape, strides, threads);
  return kernelFrom([loop](const KernelArguments& arguments) { loop.run(arguments.tensors, arguments.scratch); },
                    loop.scratchBytes());
}

bool canOverwrite(const Node& /*node*/, size_t /*operand*/, size_t /*result*/) { return true; }

}  // namespace

const KernelFamily kElementwiseKernels = {TileProgram::canRun, make, nullptr, canOverwrite};

}  // namespace onnxfit::cpu
