#pragma once

#include "runtime/backend.h"

namespace onnxfit::cpu {

/// All that the back end knows of a group of related kernels. A slot counts the operands, then the results.
struct KernelFamily {
  bool (*accepts)(const Node&);
  std::unique_ptr<Kernel> (*make)(const KernelSpec&, int threads);
  Form (*form)(const Node&, size_t slot) = nullptr;                            ///< Null: any strides will do.
  bool (*canOverwrite)(const Node&, size_t operand, size_t result) = nullptr;  ///< Null: never.
  /// For a convolution: the order in which it reads its weights or writes their gradient, if its Form cannot say that.
  std::optional<Packing> (*packing)(const Node&, size_t slot) = nullptr;
};

extern const KernelFamily kAttentionKernels;
extern const KernelFamily kAxisKernels;
extern const KernelFamily kBFloat16MatMulKernels;
extern const KernelFamily kConvolutionKernels;
extern const KernelFamily kCtcKernels;
extern const KernelFamily kCustomKernels;
extern const KernelFamily kDepthwiseKernels;
extern const KernelFamily kDirectKernels;
extern const KernelFamily kElementwiseKernels;
extern const KernelFamily kFusedConvolutionKernels;
extern const KernelFamily kGatherKernels;
extern const KernelFamily kIndexKernels;
extern const KernelFamily kMatMulKernels;
extern const KernelFamily kMovementKernels;
extern const KernelFamily kNarrowKernels;
extern const KernelFamily kPackedAttentionKernels;
extern const KernelFamily kPoolKernels;
extern const KernelFamily kRandomKernels;
extern const KernelFamily kRepackKernels;
extern const KernelFamily kRowKernels;
extern const KernelFamily kScanKernels;
extern const KernelFamily kScatterFusedKernels;
extern const KernelFamily kScatterKernels;
extern const KernelFamily kThinProductKernels;
extern const KernelFamily kWinogradKernels;

/// The family whose kernel runs the node, or null if it is left to the oracle.
const KernelFamily* familyOf(const Node& node);
/// Whether the node is a convolution that can start a fused group.
bool takesEpilogue(const Node& node);

/// For a Softmax or a SoftmaxGrad at any strides.
std::unique_ptr<Kernel> makeSoftmaxAcross(const KernelSpec& spec, int threads);

bool isAllFloat32(const Node& node);

template <Form kForm>
Form everySlot(const Node& /*node*/, size_t /*slot*/) {
  return kForm;
}

template <class KernelType>
std::unique_ptr<Kernel> makeKernel(const KernelSpec& spec, int threads) {
  return std::make_unique<KernelType>(spec, threads);
}

/// A kernel that is just a function, which has captured all that it needs from its spec.
template <class Function>
std::unique_ptr<Kernel> kernelFrom(Function function, int64_t scratchBytes = 0) {
  struct FunctionKernel final : Kernel {
    FunctionKernel(Function function, int64_t scratch) : function(std::move(function)), scratch(scratch) {}
    int64_t scratchBytes() const override { return scratch; }
    void run(const KernelArguments& arguments) override { function(arguments); }

    Function function;
    int64_t scratch;
  };
  return std::make_unique<FunctionKernel>(std::move(function), scratchBytes);
}

}  // namespace onnxfit::cpu
