#include "backends/cpu/backend.h"

#include <algorithm>

#include "backends/cpu/kernels.h"
#include "backends/cpu/threads.h"
#include "backends/reference/backend.h"
#include "base/cores.h"

namespace onnxfit {
namespace cpu {
namespace {

bool isEmpty(Value value) { return value.size() == 0; }

/// The family whose kernel runs the node, or null if it is left to the oracle.
const KernelFamily* familyOf(const Node& node) {
  if (node.op != Op::Concat && std::ranges::any_of(node.operands, isEmpty)) return nullptr;
  for (const KernelFamily* family :
       {&kMatMulKernels, &kElementwiseKernels, &kMovementKernels, &kGatherKernels, &kScatterKernels,
        &kScatterFusedKernels, &kIndexKernels, &kAxisKernels, &kRowKernels, &kAttentionKernels, &kConvolutionKernels,
        &kPoolKernels, &kRandomKernels}) {
    if (family->accepts(node)) return family;
  }
  return nullptr;
}

class CpuBackend final : public HostBackend {
 public:
  explicit CpuBackend(int threads) : threads_(threads > 0 ? threads : usableCores()) {}

  bool wantsOptimisation() const override { return true; }
  bool hasKernel(const Node& node) const override { return familyOf(node) != nullptr; }

  bool canFuse(const Node& node) const override {
    return familyOf(node) == &kElementwiseKernels || familyOf(node) == &kMatMulKernels;
  }

  bool canOverwrite(const Node& node, size_t operand, size_t result) const override {
    const KernelFamily* family = familyOf(node);
    return family != nullptr && family->canOverwrite != nullptr && family->canOverwrite(node, operand, result);
  }

  LayoutRules layoutRules() const override {
    const auto formOf = [](const Node& node, size_t slot) {
      const KernelFamily* family = familyOf(node);
      return family != nullptr && family->form != nullptr ? family->form(node, slot) : Form::Any;
    };
    return {formOf, [=](const Node& node, size_t result) { return formOf(node, node.operands.size() + result); }};
  }

  std::unique_ptr<Kernel> compile(const KernelSpec& spec) override {
    const KernelFamily* family = familyOf(spec.node);
    const ThreadCountScope scope(threads_);
    return family != nullptr ? family->make(spec, threads_) : makeOracleKernel(spec);
  }

  void beginRun() override {
    running_.emplace(threads_);
    spreadThreads();
    flushDenormals(true);
  }

  void endRun() noexcept override {
    flushDenormals(false);
    running_.reset();
  }

 private:
  int threads_;
  std::optional<ThreadCountScope> running_;
};

}  // namespace

bool isAllFloat32(const Node& node) {
  return std::ranges::all_of(node.operands, [](Value operand) { return operand.dtype() == DType::F32; });
}

}  // namespace cpu

std::unique_ptr<Backend> makeCpuBackend(int threads) { return std::make_unique<cpu::CpuBackend>(threads); }

}  // namespace onnxfit
