// Any convolution, as a matrix product for each group with the patches of its input (implicit GEMM). Activations and
// weights are both channels-last, so a group's weights are a matrix with a column for each tap and channel.
#include <algorithm>

#include "backends/cpu/fused_convolution.h"
#include "backends/cpu/kernels.h"
#include "backends/cpu/patches.h"

namespace onnxfit::cpu {
namespace {

/// A convolution's three tensors, as one group's matrices.
struct Geometry {
  explicit Geometry(const Node& node)
      : sliding(node),
        groups(node.attributes.integer("groups")),
        sources(sliding.inputShape[1] / groups),
        targets(sliding.outputShape[1] / groups),
        factors(factorsOf(node)),
        patches(sliding, groups) {}

  Matrix x(const float* data, int64_t group) const { return {data + group * sources, groups * sources, 1}; }
  Matrix y(const float* data, int64_t group) const { return {data + group * targets, groups * targets, 1}; }
  Matrix w(const float* data, int64_t group) const {
    return {data + group * targets * patches.columns(), patches.columns(), 1};
  }

  SlidingWindow sliding;
  int64_t groups;
  int64_t sources;  ///< A group's channels, as are the targets.
  int64_t targets;
  Factors factors;
  Patches patches;
};

/// y = patches w'
class ForwardKernel final : public Kernel {
 public:
  ForwardKernel(const KernelSpec& spec, int threads)
      : geometry_(convolutionOf(spec.node)),
        epilogue_(spec.node.op == Op::Fused ? std::optional(ConvolutionEpilogue(spec)) : std::nullopt),
        product_({.batch = geometry_.groups,
                  .rows = geometry_.patches.rows(),
                  .columns = geometry_.targets,
                  .depth = geometry_.patches.columns(),
                  .factors = geometry_.factors,
                  .gathersA = !geometry_.patches.isPointwise(),
                  .finishedElements = epilogue_ ? epilogue_->tileSize() : 0,
                  .ownBytes = epilogue_ ? epilogue_->scratchBytes() : 0},
                 threads) {}

  int64_t scratchBytes() const override { return product_.scratchBytes(); }

  void run(const KernelArguments& arguments) override {
    product_.forEachBlock(arguments.scratch, [&](const Block& block, std::byte* scratch) {
      Operands operands(geometry_);
      operands.a = geometry_.x(arguments.floats(0), block.batch);
      operands.b = geometry_.w(arguments.floats(1), block.batch).transposed();
      operands.c = geometry_.y(arguments.floats(2), block.batch);
      if (epilogue_) operands.epilogue.emplace(*epilogue_, arguments, product_.ownPart(scratch));
      product_.multiply(block, operands, scratch);
    });
  }

 private:
  struct Operands final : ProductOperands {
    explicit Operands(const Geometry& geometry) : geometry(geometry) {}

    void gatherRows(float* to, int64_t stride, Block part) const override {
      geometry.patches.gather(to, stride, a.data, part);
    }

    void finish(float* sums, int64_t stride, Block part) override {
      epilogue.value().finish(
          {sums, stride, part.firstRow, part.rows, part.batch * geometry.targets + part.firstColumn, part.columns});
    }

    const Geometry& geometry;
    std::optional<ConvolutionEpilogue::Task> epilogue;
  };

  Geometry geometry_;
  std::optional<ConvolutionEpilogue> epilogue_;
  BlockedProduct product_;
};

/// dx = dy w, where the patches do not overlap or leave gaps.
std::unique_ptr<Kernel> makePointwiseInputGradient(const Geometry& geometry, int threads) {
  const BlockedProduct product(
      {geometry.groups, geometry.patches.rows(), geometry.sources, geometry.targets, geometry.factors}, threads);
  const auto run = [=](const KernelArguments& arguments) {
    product.forEachBlock(arguments.scratch, [&](const Block& block, std::byte* scratch) {
      ProductOperands operands;
      operands.a = geometry.y(arguments.floats(0), block.batch);
      operands.b = geometry.w(arguments.floats(1), block.batch);
      operands.c = geometry.x(arguments.floats(2), block.batch);
      product.multiply(block, operands, scratch);
    });
  };
  return kernelFrom(run, product.scratchBytes());
}

/// The patches' gradient is dy w, and each strip of it is added to dx at once. Tasks that run together must not add to
/// the same place, so they have other channels, other examples, or bands of rows that are not neighbours.
class InputGradientKernel final : public Kernel {
 public:
  InputGradientKernel(const KernelSpec& spec, int threads)
      : geometry_(spec.node),
        threads_(threads),
        clearing_(spec.node.types[0].size(), 1, threads),
        product_({.batch = 1,
                  .rows = geometry_.patches.rows(),
                  .columns = geometry_.patches.columns(),
                  .depth = geometry_.targets,
                  .factors = geometry_.factors,
                  .finishedElements = 4096},
                 /*threads=*/1) {
    // Each band packs all the weights that it reads, so few pixels are better shared out by channels.
    constexpr int64_t kFewestRows = 256;
    constexpr int64_t kFewestChannels = 48;
    const SlidingWindow& sliding = geometry_.sliding;
    const int64_t wanted = threads == 1 ? 1 : ceilDiv(int64_t{4} * threads, geometry_.groups);
    bands_ = std::clamp<int64_t>(geometry_.patches.rows() / kFewestRows, 1, wanted);
    slices_ = std::clamp<int64_t>(geometry_.sources / kFewestChannels, 1, bands_ < threads ? ceilDiv(wanted, 2) : 1);
    units_ = sliding.outputShape[0];
    if (bands_ <= units_ && (units_ % bands_ == 0 || units_ >= 2 * bands_)) return;
    units_ *= sliding.outputShape[2];
    const int64_t overlapped = (sliding.window[0] - 1) * sliding.dilations[0] / sliding.strides[0];
    rounds_ = overlapped > 0 ? 2 : 1;
    bands_ = std::clamp<int64_t>(units_ / std::max<int64_t>(overlapped, 1), 1, rounds_ * bands_);
  }

  int64_t scratchBytes() const override { return threads_ * product_.threadBytes(); }

  void run(const KernelArguments& arguments) override {
    parallelTasks(clearing_.tasks(), [&](int64_t task, int /*thread*/) {
      std::fill(arguments.floats(2) + clearing_.begin(task), arguments.floats(2) + clearing_.end(task), 0.0F);
    });
    const int64_t parts = geometry_.groups * slices_;
    for (int64_t round = 0; round < rounds_; ++round) {
      const int64_t bands = ceilDiv(bands_ - round, rounds_);
      parallelTasks(bands * parts, [&](int64_t task, int thread) {
        // Neighbouring groups share cache lines, so they should not run at the same time.
        const int64_t part = task / bands;
        addBand(arguments, task % bands * rounds_ + round, part / slices_, part % slices_,
                arguments.scratch + thread * product_.threadBytes());
      });
    }
  }

 private:
  struct Operands final : ProductOperands {
    Operands(const Patches& patches, float* target) : patches(patches), target(target) {}
    void finish(float* sums, int64_t stride, Block part) override { patches.scatterAdd(target, sums, stride, part); }

    const Patches& patches;
    float* target;
  };

  void addBand(const KernelArguments& arguments, int64_t band, int64_t group, int64_t slice, std::byte* scratch) const {
    Operands operands(geometry_.patches, arguments.floats(2) + group * geometry_.sources);
    operands.a = geometry_.y(arguments.floats(0), group);
    operands.b = geometry_.w(arguments.floats(1), group);
    const auto rowOf = [&](int64_t i) { return units_ * i / bands_ * (geometry_.patches.rows() / units_); };
    const int64_t width = slices_ == 1 ? geometry_.patches.columns() : geometry_.sources;
    const auto columnOf = [&](int64_t i) { return std::min(roundUp(width * i / slices_, 16), width); };
    for (int64_t first = 0; first < geometry_.patches.columns(); first += width) {
      product_.multiply({0, rowOf(band), first + columnOf(slice), rowOf(band + 1) - rowOf(band),
                         columnOf(slice + 1) - columnOf(slice)},
                        operands, scratch);
    }
  }

  Geometry geometry_;
  int threads_;
  Partition clearing_;
  BlockedProduct product_;
  int64_t units_;  // What bands are made of: examples, or their positions along the first axis.
  int64_t bands_;
  int64_t slices_;
  int64_t rounds_ = 1;
};

/// dw = dy' patches. Each range of pixels has sums of its own, which are added up in a fixed order.
class WeightGradientKernel final : public Kernel {
 public:
  WeightGradientKernel(const KernelSpec& spec, int threads)
      : geometry_(spec.node),
        weights_(spec.node.types[0].size()),
        rangePixels_(chooseRange(threads)),
        ranges_(ceilDiv(geometry_.patches.rows(), rangePixels_)),
        adding_(weights_, ranges_ - 1, threads),
        product_({.batch = ranges_ * geometry_.groups,
                  .rows = geometry_.targets,
                  .columns = geometry_.patches.columns(),
                  .depth = rangePixels_,
                  .factors = geometry_.factors,
                  .packsA = true,
                  .gathersB = !geometry_.patches.isPointwise()},
                 threads) {}

  int64_t scratchBytes() const override {
    return product_.scratchBytes() + (ranges_ - 1) * weights_ * int64_t{sizeof(float)};
  }

  void run(const KernelArguments& arguments) override {
    auto* others = reinterpret_cast<float*>(arguments.scratch + product_.scratchBytes());
    product_.forEachBlock(arguments.scratch, [&](const Block& block, std::byte* scratch) {
      const int64_t range = block.batch / geometry_.groups;
      const int64_t group = block.batch % geometry_.groups;
      Operands operands(geometry_.patches, geometry_.x(arguments.floats(0), group), range * rangePixels_);
      operands.a = geometry_.y(arguments.floats(1), group).from(operands.firstPixel, 0).transposed();
      operands.b = operands.x.from(operands.firstPixel, 0);
      operands.c = geometry_.w(range == 0 ? arguments.floats(2) : others + (range - 1) * weights_, group);
      operands.depth = std::min(rangePixels_, geometry_.patches.rows() - operands.firstPixel);
      product_.multiply(block, operands, scratch);
    });
    parallelTasks(adding_.tasks(), [&](int64_t task, int /*thread*/) {
      const int64_t first = adding_.begin(task);
      addRows_(arguments.floats(2) + first, 0, {others + first, weights_, 1}, ranges_ - 1, adding_.end(task) - first);
    });
  }

 private:
  struct Operands final : ProductOperands {
    Operands(const Patches& patches, Matrix x, int64_t firstPixel) : patches(patches), x(x), firstPixel(firstPixel) {}

    Matrix gatherColumns(float* to, Block part) const override {
      const int64_t stride = roundUp(part.columns, BlockedProduct::kSlack) + BlockedProduct::kSlack;
      part.firstRow += firstPixel;
      patches.gather(to, stride, x.data, part);
      return {to, stride, 1};
    }

    const Patches& patches;
    Matrix x;
    int64_t firstPixel;
  };

  /// Threads share the pixels while the sums are small, and otherwise the sums.
  int64_t chooseRange(int threads) const {
    constexpr int64_t kMostSums = 1 << 21;
    constexpr int64_t kFewestPixels = 512;
    const int64_t pixels = geometry_.patches.rows();
    const int64_t wanted = threads == 1 ? 1 : std::min(kMostSums / weights_, pixels / kFewestPixels);
    return ceilDiv(pixels, std::clamp<int64_t>(wanted, 1, int64_t{4} * threads));
  }

  Geometry geometry_;
  int64_t weights_;
  int64_t rangePixels_;
  int64_t ranges_;
  Partition adding_;
  BlockedProduct product_;
  decltype(TileRoutines::addRows) addRows_ = tileRoutines().addRows;
};

std::unique_ptr<Kernel> make(const KernelSpec& spec, int threads) {
  if (spec.node.op == Op::ConvWeightGrad) return std::make_unique<WeightGradientKernel>(spec, threads);
  if (spec.node.op != Op::ConvInputGrad) return std::make_unique<ForwardKernel>(spec, threads);
  const Geometry geometry(spec.node);
  if (geometry.patches.isPointwise()) return makePointwiseInputGradient(geometry, threads);
  return std::make_unique<InputGradientKernel>(spec, threads);
}

bool accepts(const Node& node) { return isConvolution(node.op) && isAllFloat32(node) && node.types[0].rank() <= 5; }

}  // namespace

const KernelFamily kConvolutionKernels = {accepts, make, everySlot<Form::ChannelsLast>};

}  // namespace onnxfit::cpu
