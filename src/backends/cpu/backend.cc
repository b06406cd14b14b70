#include "backends/cpu/backend.h"

#include <algorithm>

#include "backends/cpu/fenced.h"
#include "backends/cpu/kernels.h"
#include "backends/cpu/threads.h"
#include "backends/reference/backend.h"
#include "base/cores.h"
#include "ir/loop.h"

namespace onnxfit {
namespace cpu {
namespace {

bool isEmpty(Value value) { return value.size() == 0; }

}  // namespace

const KernelFamily* familyOf(const Node& node) {
  if (node.op != Op::Concat && std::ranges::any_of(node.operands, isEmpty)) return nullptr;
  if (kBFloat16MatMulKernels.accepts(node)) return &kBFloat16MatMulKernels;
  for (const KernelFamily* family : {&kRepackKernels,       &kNarrowKernels,    &kFusedConvolutionKernels,
                                     &kThinProductKernels,  &kMatMulKernels,    &kElementwiseKernels,
                                     &kMovementKernels,     &kGatherKernels,    &kScatterKernels,
                                     &kScatterFusedKernels, &kIndexKernels,     &kAxisKernels,
                                     &kRowKernels,          &kAttentionKernels, &kPackedAttentionKernels,
                                     &kDirectKernels,       &kDepthwiseKernels, &kWinogradKernels,
                                     &kConvolutionKernels,  &kPoolKernels,      &kRandomKernels,
                                     &kCtcKernels,          &kCustomKernels,    &kScanKernels}) {
    if (family->accepts(node)) return family;
  }
  return nullptr;
}

namespace {

bool callsOneDnn(const Node& node) {
  if (node.op != Op::Scan) return familyOf(node) == &kBFloat16MatMulKernels;
  return std::ranges::any_of(LoopParts(node).bodies[0]->nodes(), [](const Node* inner) { return callsOneDnn(*inner); });
}

std::optional<Packing> packingOf(const Node& node, size_t slot) {
  const KernelFamily* family = familyOf(node);
  return family != nullptr && family->packing != nullptr ? family->packing(node, slot) : std::nullopt;
}

std::optional<Creator> creatorOf(const Node& node, size_t operand) {
  if (!isConvolution(node.op) || familyOf(node) == nullptr) return matrixOrTableCreator(node, operand);
  const Box whole = Box::whole(node.operands[operand].shape());
  return Creator{Creator::Kind::Convolution,
                 packingOf(node, operand).value_or(Packing::inOrder(whole, channelsLastOrder(whole.rank())))};
}

class CpuBackend final : public HostBackend {
 public:
  CpuBackend(int threads, bool followsReaders)
      : threads_(threads > 0 ? threads : usableCores()), followsReaders_(followsReaders) {}

  // To touch new memory for the first time takes longer than the copy, and threads can do that side by side.
  void upload(std::byte* to, Bytes from) override {
    constexpr int64_t kLeastShared = 1 << 20;
    const int64_t bytes = std::ssize(from);
    if (bytes < kLeastShared) return HostBackend::upload(to, from);
    const ThreadCountScope scope(threads_, pool_);
    const int64_t share = roundUp(ceilDiv(bytes, threads_), kAlignment);
    parallelTasks(ceilDiv(bytes, share), [&](int64_t task, int /*thread*/) {
      copy(to + task * share, from.data() + task * share, std::min(share, bytes - task * share));
    });
  }

  bool wantsOptimisation() const override { return true; }
  bool packsAttention() const override { return true; }
  bool roundsFactors() const override { return true; }
  int64_t loopParts() const override { return threads_; }
  bool hasKernel(const Node& node) const override { return familyOf(node) != nullptr; }

  bool canFuse(const Node& node) const override {
    return familyOf(node) == &kElementwiseKernels || familyOf(node) == &kMatMulKernels || takesEpilogue(node);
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
    return {.operand = formOf,
            .result = [=](const Node& node, size_t result) { return formOf(node, node.operands.size() + result); },
            .packing = packingOf,
            .creator = creatorOf,
            .followsReaders = followsReaders_};
  }

  std::unique_ptr<Kernel> compile(const KernelSpec& spec) override {
    const KernelFamily* family = familyOf(spec.node);
    if (callsOneDnn(spec.node)) pool_ = Pool::OpenMp;
    // oneDNN's choice of kernel depends on the number of threads.
    const ThreadCountScope scope(threads_, pool_);
#ifdef __SANITIZE_ADDRESS__
    if (family != nullptr) return fenced(family->make(spec, threads_), spec);
#endif
    return family != nullptr ? family->make(spec, threads_) : makeOracleKernel(spec);
  }

  void beginRun() override {
    running_.emplace(threads_, pool_);
    flushedBefore_ = flushesDenormals();
    // Adam's moments for rarely used weights decay into that range, where many processors are a hundred times slower.
    flushDenormals(true);
  }

  void endRun() noexcept override {
    flushDenormals(flushedBefore_);
    running_.reset();
  }

 private:
  int threads_;
  bool followsReaders_;
  Pool pool_ = Pool::Own;
  std::optional<ThreadCountScope> running_;
  bool flushedBefore_ = false;
};

}  // namespace

bool isAllFloat32(const Node& node) {
  return std::ranges::all_of(node.operands, [](Value operand) { return operand.dtype() == DType::F32; });
}

}  // namespace cpu

std::unique_ptr<Backend> makeCpuBackend(int threads, bool activationsFollowReaders) {
  return std::make_unique<cpu::CpuBackend>(threads, activationsFollowReaders);
}

}  // namespace onnxfit
