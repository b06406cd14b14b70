// A minimal build has no oneDNN.
#include "backends/cpu/bf16_matmul.h"

#include "backends/cpu/kernels.h"

namespace onnxfit::cpu {

BFloat16Support findBFloat16Support() { return BFloat16Support::None; }

const KernelFamily kBFloat16MatMulKernels = {[](const Node& /*node*/) { return false; }, nullptr};

}  // namespace onnxfit::cpu
