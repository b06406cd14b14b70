// Convolutions with few channels in a group, and sums over windows. A matrix product would leave most lanes empty, so
// here a vector holds neighbouring pixels instead. The tensors may have any strides.
#include "backends/cpu/simd/direct.h"

#include <algorithm>

#include "backends/cpu/direct_tiling.h"
#include "backends/cpu/kernels.h"
#include "backends/cpu/threads.h"
#include "ir/factors.h"

namespace onnxfit::cpu {
namespace {

constexpr int64_t kFloatBytes = sizeof(float);

bool isPool(const Node& node) { return node.op == Op::SumPool || node.op == Op::SumPoolGrad; }
bool isBackward(const Node& node) { return node.op == Op::ConvInputGrad || node.op == Op::SumPoolGrad; }

/// A pool is a depthwise convolution whose weights are all 1.
int64_t groupsOf(const Node& node) { return isPool(node) ? node.types[0].shape[1] : node.attributes.integer("groups"); }

DirectTiling tilingOf(const Node& node) { return {SlidingWindow(node), groupsOf(node), isBackward(node)}; }

/// What the kernels of all three directions have.
struct Plan {
  Plan(const KernelSpec& spec, const Ints& weightStrides)
      : tiling(tilingOf(spec.node)),
        weights(weightStrides),
        vectors(tiling.listVectors(routines.lanes)),
        terms(tiling.listTerms(weights)) {}

  int64_t threadFloats() const { return tiling.bundleSize() * (tiling.sourceFloats() + tiling.targetFloats()); }
  float* targetPlanes(float* planes) const { return planes + tiling.bundleSize() * tiling.sourceFloats(); }

  const DirectRoutines& routines = directRoutines();
  DirectTiling tiling;
  DirectTiling::Image weights;
  Ints vectors;
  std::vector<std::vector<DirectTerm>> terms;
};

/// The forward pass, or the input's gradient.
class ImageKernel final : public Kernel {
 public:
  ImageKernel(const KernelSpec& spec, int threads)
      : hasWeights_(!isPool(spec.node)),
        plan_(spec, hasWeights_ ? spec.strides[1] : Ints(spec.strides[0].size())),
        source_(spec.strides[0]),
        target_(spec.strides.back()),
        groupStride_((isBackward(spec.node) ? plan_.tiling.sources() : plan_.tiling.targets()) *
                     plan_.weights.strides[0]),
        targetStride_(isBackward(spec.node) ? plan_.weights.channelStride : plan_.weights.strides[0]),
        threads_(threads),
        partition_(plan_.tiling.boxesPerGroup() * plan_.tiling.bundles(), plan_.tiling.productsPerBox(), threads) {}

  int64_t scratchBytes() const override { return threads_ * plan_.threadFloats() * kFloatBytes; }

  void run(const KernelArguments& arguments) override {
    parallelTasks(partition_.tasks(), [&](int64_t task, int thread) {
      const int64_t bundles = plan_.tiling.bundles();
      for (int64_t item = partition_.begin(task); item < partition_.end(task); ++item) {
        convolveBox(arguments, plan_.tiling.boxAt(item % bundles, item / bundles),
                    reinterpret_cast<float*>(arguments.scratch) + thread * plan_.threadFloats());
      }
    });
  }

 private:
  void convolveBox(const KernelArguments& arguments, const DirectTiling::Box& box, float* planes) const {
    static constexpr float kOne = 1;
    const DirectTiling& tiling = plan_.tiling;
    const float* weights = hasWeights_ ? arguments.floats(1) : &kOne;
    float* targets = plan_.targetPlanes(planes);
    tiling.loadSource(planes, arguments.floats(0), source_, box);
    for (int64_t phase = 0; phase < tiling.targetPhases(); ++phase) {
      const DirectSum sum = {plan_.vectors, plan_.terms[phase], tiling.targets(), tiling.planeStride(), targetStride_};
      for (int64_t group = 0; group < box.groups; ++group) {
        plan_.routines.convolve(sum, targets + group * tiling.targetFloats(), planes + group * tiling.sourceFloats(),
                                weights + (box.firstGroup + group) * groupStride_);
      }
      tiling.storeTarget(arguments.floats(hasWeights_ ? 2 : 1), target_, targets, box, phase);
    }
  }

  bool hasWeights_;
  Plan plan_;
  DirectTiling::Image source_;
  DirectTiling::Image target_;
  int64_t groupStride_;  // In the weights, as is the next.
  int64_t targetStride_;
  int threads_;
  Partition partition_;
};

/// Each range of boxes has totals of its own, which are added up in a fixed order.
class WeightKernel final : public Kernel {
 public:
  WeightKernel(const KernelSpec& spec, int threads)
      : plan_(spec, spec.strides[2]),
        source_(spec.strides[0]),
        target_(spec.strides[1]),
        weights_(spec.node.types[0].size()),
        threads_(threads),
        ranges_(Partition(plan_.tiling.boxesPerGroup(), plan_.tiling.productsPerBox(), threads)
                    .withAtMost(ceilDiv(int64_t{4} * threads, plan_.tiling.bundles()))),
        adding_(spec.node.types[0].shape[0], ranges_.tasks() * std::ssize(plan_.terms[0]), threads) {}

  int64_t scratchBytes() const override {
    return (threads_ * plan_.threadFloats() + ranges_.tasks() * weights_) * kFloatBytes;
  }

  void run(const KernelArguments& arguments) override {
    auto* planes = reinterpret_cast<float*>(arguments.scratch);
    float* totals = planes + threads_ * plan_.threadFloats();
    parallelTasks(ranges_.tasks() * plan_.tiling.bundles(), [&](int64_t task, int thread) {
      const int64_t range = task % ranges_.tasks();
      correlateRange(arguments, task / ranges_.tasks(), range, totals + range * weights_,
                     planes + thread * plan_.threadFloats());
    });
    const std::vector<DirectTerm>& terms = plan_.terms[0];
    adding_.forEach([&](int64_t channel) {
      for (size_t i = 0; i < terms.size(); ++i) {
        float total = 0;
        for (int64_t range = 0; range < ranges_.tasks(); ++range)
          total += totals[range * weights_ + channel * terms.size() + i];
        arguments.floats(2)[channel * plan_.weights.strides[0] + terms[i].weight] = total;
      }
    });
  }

 private:
  void correlateRange(const KernelArguments& arguments, int64_t bundle, int64_t range, float* totals,
                      float* planes) const {
    const DirectTiling& tiling = plan_.tiling;
    const DirectSum sum = {plan_.vectors, plan_.terms[0], tiling.targets(), tiling.planeStride()};
    const int64_t groupWeights = sum.targets * std::ssize(sum.terms);
    const DirectTiling::Box first = tiling.boxAt(bundle, 0);
    totals += first.firstGroup * groupWeights;
    std::fill_n(totals, first.groups * groupWeights, 0.0F);
    // The lanes beyond a box's pixels must add nothing.
    std::fill_n(planes, plan_.threadFloats(), 0.0F);
    float* targets = plan_.targetPlanes(planes);
    for (int64_t index = ranges_.begin(range); index < ranges_.end(range); ++index) {
      const DirectTiling::Box box = tiling.boxAt(bundle, index);
      tiling.loadSource(planes, arguments.floats(0), source_, box);
      tiling.loadTarget(targets, arguments.floats(1), target_, box);
      for (int64_t group = 0; group < box.groups; ++group) {
        plan_.routines.correlate(sum, totals + group * groupWeights, planes + group * tiling.sourceFloats(),
                                 targets + group * tiling.targetFloats());
      }
    }
  }

  Plan plan_;
  DirectTiling::Image source_;
  DirectTiling::Image target_;
  int64_t weights_;
  int threads_;
  Partition ranges_;
  Partition adding_;
};

// The next two give about the cycles for each product. Their constants were fitted to 2,500 random channels-last
// convolutions on AVX2, and no timing is done here, so that a run repeats.

double directCost(const Node& node) {
  const DirectTiling tiling = tilingOf(node);
  const double multiplyAdd = 0.08 + 0.09 / static_cast<double>(std::min<int64_t>(tiling.targets(), 4));
  return multiplyAdd * tiling.multiplyAddsPerProduct(8) + 1.25 * tiling.copiesPerProduct();
}

/// An implicit GEMM multiplies whole vectors, and copies each run of neighbouring taps.
double productCost(const Node& node, const SlidingWindow& sliding, int64_t groups) {
  const int64_t taps = elementCount(sliding.window);
  const int64_t columns = sliding.inputShape[1] / groups * taps;
  const int64_t targets = sliding.outputShape[1] / groups;
  const int64_t runs = groups == 1 && sliding.dilations.back() == 1 ? taps / sliding.window.back() : taps;
  const int64_t done = node.op == Op::Conv ? roundUp(targets, 8) * columns : targets * roundUp(columns, 8);
  const int64_t copying = 50 + 12 * runs + columns + targets / 2;
  return (0.09 * static_cast<double>(done) + static_cast<double>(copying)) / static_cast<double>(targets * columns);
}

bool accepts(const Node& node) {
  if (!(isConvolution(node.op) || isPool(node)) || !isAllFloat32(node)) return false;
  if (node.types[0].rank() > 5 || node.types[0].size() == 0 || factorsOf(node) != Factors::Float32) return false;
  const SlidingWindow sliding(node);
  const int64_t groups = groupsOf(node);
  const auto [fewer, more] = std::minmax({sliding.inputShape[1] / groups, sliding.outputShape[1] / groups});
  if (fewer > 16 || std::ranges::any_of(sliding.strides, [](int64_t stride) { return stride > 16; })) return false;
  // The depthwise and pooling kernels have a channel in each lane.
  if (more == 1 && (groups > 1 || isPool(node))) return groups < 8 && directCost(node) < 4;
  // A product has an epilogue, which counts for a wide result. For a narrow one, it counts more to read any layout.
  const double margin = sliding.outputShape[1] / groups > 8 ? 1.25 : 0.8;
  return margin * directCost(node) < productCost(node, sliding, groups);
}

std::unique_ptr<Kernel> make(const KernelSpec& spec, int threads) {
  return spec.node.op == Op::ConvWeightGrad ? makeKernel<WeightKernel>(spec, threads)
                                            : makeKernel<ImageKernel>(spec, threads);
}

}  // namespace

const KernelFamily kDirectKernels = {accepts, make};

}  // namespace onnxfit::cpu
