// A convolution with an epilogue. Each task has oneDNN convolve a few small images, or a band of a large one's rows, on
// one thread. oneDNN's post-operations would not do, because they cannot also keep what the backward pass needs.
#include <atomic>
#include <map>

#include "backends/cpu/convolution.h"
#include "backends/cpu/fused_convolution.h"
#include "backends/cpu/threads.h"
#include "base/error.h"

namespace onnxfit::cpu {
namespace {

/// A band of the result shares the L2 cache with its source and the weights.
constexpr int64_t kBandBytes = 256 << 10;
constexpr int64_t kFloatBytes = sizeof(float);

class BandedKernel final : public Kernel {
 public:
  BandedKernel(const KernelSpec& spec, int threads) try : epilogue_(spec), threads_(threads) {
    const Node& node = convolutionOf(spec.node);
    storedWeights_ = storedWeightsOf(node);
    groups_ = node.attributes.integer("groups");
    const ThreadCountScope alone(1);
    cutIntoBands(SlidingWindow(node));
  } catch (const dnnl::error& error) {
    fail("{}: oneDNN has no kernel for it: {}", spec.node.origin, error.what());
  }

  int64_t scratchBytes() const override { return weightBytes_ + threads_ * threadBytes(); }

  void run(const KernelArguments& arguments) override {
    std::atomic<bool> failed = false;
    {
      const ThreadCountScope alone(1);
      for (const auto& [weights, offset, calls] : reorders_) {
        if (!calls.run(
                {nullptr, arguments.tensors[1], nullptr, arguments.scratch + offset, arguments.scratch + weightBytes_}))
          failed = true;
      }
    }
    parallelTasks(std::ssize(bands_), [&](int64_t task, int thread) {
      if (!runBand(bands_[task], arguments, thread)) failed = true;
    });
    if (failed) fail("oneDNN could not run a convolution");
  }

 private:
  /// Weights in an order that some bands want, and that is not the stored one.
  struct Reorder {
    Descriptor weights;
    int64_t offset;
    Calls calls;
  };
  /// What the bands of one shape share.
  struct Routine {
    std::optional<int64_t> weightOffset;
    std::vector<Calls> byThread;
  };
  struct Band {
    const Routine* routine;
    int64_t sourceOffset;
    ConvolutionEpilogue::Piece piece;
  };

  int64_t threadBytes() const { return libraryBytes_ + bandBytes_ + epilogue_.scratchBytes(); }

  void cutIntoBands(const SlidingWindow& whole) {
    const Shape& source = whole.inputShape;
    const Shape& target = whole.outputShape;
    const int64_t rowPixels = elementCount(target, 3, std::ssize(target));
    const int64_t sourceRow = source[1] * elementCount(source, 3, std::ssize(source));
    const int64_t span = (whole.window[0] - 1) * whole.dilations[0] + 1;
    const auto firstSeenBy = [&](int64_t row) { return row * whole.strides[0] - whole.padding[0]; };

    const int64_t bytes =
        std::clamp(elementCount(target) * kFloatBytes / (int64_t{4} * threads_), kBandBytes / 16, kBandBytes);
    const int64_t fitting = ceilDiv(bytes, rowPixels * target[1] * kFloatBytes);
    const int64_t images = std::max<int64_t>(fitting / target[2], 1);
    // oneDNN cannot convolve a band that sees nothing but padding.
    const bool canCut = whole.padding[0] < span && firstSeenBy(target[2] - 1) < source[2];
    const int64_t rows = canCut ? ceilDiv(target[2], ceilDiv(target[2], fitting)) : target[2];

    for (int64_t image = 0; image < target[0]; image += images) {
      for (int64_t row = 0; row < target[2]; row += rows) {
        SlidingWindow band = whole;
        band.inputShape[0] = band.outputShape[0] = std::min(images, target[0] - image);
        band.outputShape[2] = std::min(rows, target[2] - row);
        const int64_t top = std::max<int64_t>(firstSeenBy(row), 0);
        if (rows < target[2]) {
          band.inputShape[2] = std::min(firstSeenBy(row + band.outputShape[2] - 1) + span, source[2]) - top;
          band.padding[0] = top - firstSeenBy(row);
        }
        const int64_t pixels = band.outputShape[0] * band.outputShape[2] * rowPixels;
        bands_.push_back({&routineFor(band),
                          (image * source[2] + top) * sourceRow * kFloatBytes,
                          {nullptr, target[1], (image * target[2] + row) * rowPixels, pixels, 0, target[1]}});
      }
    }
  }

  const Routine& routineFor(const SlidingWindow& band) {
    Routine& routine = routines_[{band.inputShape[0], band.inputShape[2], band.outputShape[2], band.padding[0]}];
    if (!routine.byThread.empty()) return routine;
    const ConvolutionProblem problem(band, groups_);
    const auto forward = problem.describe<dnnl::convolution_forward>();
    const dnnl::convolution_forward primitive(forward);
    const Descriptor weights = forward.weights_desc();
    if (weights != storedWeights_) routine.weightOffset = reorderTo(weights);
    routine.byThread.resize(threads_);
    for (Calls& calls : routine.byThread) {
      calls.add(primitive, forward,
                {{DNNL_ARG_SRC, problem.x, 0}, {DNNL_ARG_WEIGHTS, weights, 1}, {DNNL_ARG_DST, problem.y, 2}});
      bandBytes_ = std::max(bandBytes_, calls.bytesAt(2));
      libraryBytes_ = std::max(libraryBytes_, calls.bytesAt(kLibraryScratch));
    }
    return routine;
  }

  int64_t reorderTo(const Descriptor& weights) {
    for (const Reorder& known : reorders_) {
      if (known.weights == weights) return known.offset;
    }
    Reorder& reorder = reorders_.emplace_back(Reorder{weights, weightBytes_});
    reorder.calls.addReorder(storedWeights_, 1, weights, kPacked);
    weightBytes_ += reorder.calls.bytesAt(kPacked);
    libraryBytes_ = std::max(libraryBytes_, reorder.calls.bytesAt(kLibraryScratch));
    return reorder.offset;
  }

  bool runBand(const Band& band, const KernelArguments& arguments, int thread) const {
    const ThreadCountScope alone(1);
    std::byte* scratch = arguments.scratch + weightBytes_ + thread * threadBytes();
    std::byte* result = scratch + libraryBytes_;
    const auto& [weightOffset, byThread] = *band.routine;
    std::byte* weights = weightOffset ? arguments.scratch + *weightOffset : arguments.tensors[1];
    if (!byThread[thread].run({arguments.tensors[0] + band.sourceOffset, weights, result, nullptr, scratch}))
      return false;
    ConvolutionEpilogue::Piece piece = band.piece;
    piece.data = reinterpret_cast<float*>(result);
    ConvolutionEpilogue::Task(epilogue_, arguments, result + bandBytes_).finish(piece);
    return true;
  }

  ConvolutionEpilogue epilogue_;
  int threads_;
  int64_t groups_ = 1;
  Descriptor storedWeights_;
  std::vector<Reorder> reorders_;
  std::map<Ints, Routine> routines_;
  std::vector<Band> bands_;
  int64_t weightBytes_ = 0;
  int64_t libraryBytes_ = 0;
  int64_t bandBytes_ = 0;
};

}  // namespace

// Each band reads all the weights, so they must be small. With large ones, an epilogue would save little anyway.
bool suitsBands(const Node& convolution) { return convolution.operands[1].type().bytes() <= 2 * kBandBytes; }

std::unique_ptr<Kernel> makeBandedConvolution(const KernelSpec& spec, int threads) {
  return std::make_unique<BandedKernel>(spec, threads);
}

}  // namespace onnxfit::cpu
