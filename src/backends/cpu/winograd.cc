// Dense 3x3 convolutions of stride 1 by Winograd's F(4x4, 3x3), which needs a quarter of the multiplications.
//
// Tiles of the images and windows of weights are transformed into 36 points each. At each point, the sum over channels,
// or for the weights' gradient over tiles, is then a matrix product. A task transforms only as many tiles as it is
// about to multiply, so the points, which are 2.25 times as large as the images, stay in the caches.
#include "backends/cpu/simd/winograd.h"

#include <algorithm>
#include <numeric>

#include "backends/cpu/fused_convolution.h"
#include "backends/cpu/kernels.h"
#include "backends/cpu/simd/rows.h"
#include "backends/cpu/simd/tiles.h"
#include "backends/cpu/threads.h"
#include "backends/cpu/winograd_tiling.h"

namespace onnxfit::cpu {
namespace {

constexpr int64_t kBlock = WinogradTiling::kBlock;
/// Added to distances that would be powers of two, and so crowd into few sets of the cache.
constexpr int64_t kSkew = 16;
/// The tiles that are transformed and multiplied together. Each round streams all the weights' points once.
constexpr int64_t kRoundTiles = 64;
constexpr int64_t kFloatBytes = sizeof(float);

struct Range {
  int64_t first;
  int64_t count;
};

/// One of `parts` nearly equal parts, cut at multiples of `unit`.
Range cut(Range whole, int64_t unit, int64_t parts, int64_t part) {
  const auto start = [&](int64_t i) { return std::min(ceilDiv(whole.count, unit) * i / parts * unit, whole.count); };
  return {whole.first + start(part), start(part + 1) - start(part)};
}

/// What both kernels share. A task is a range of tiles and a range of target channels, and takes its tiles in rounds.
class WinogradKernel : public Kernel {
 protected:
  WinogradKernel(const Node& node, int threads) : tiling_(node), threads_(threads) {}

  /// The channels are cut only as far as it takes to keep every thread busy, since each part transforms the patches.
  void chooseTasks(int64_t fewestTiles, int64_t partsPerThread) {
    tileParts_ = std::clamp<int64_t>(tiling_.tiles() / fewestTiles, 1, threads_ == 1 ? 1 : threads_ * partsPerThread);
    targetParts_ = std::min(ceilDiv(threads_, tileParts_), ceilDiv(tiling_.targets(), panel_));
  }

  struct Round {
    Range tiles;
    Range targets;
    int64_t tilePart;
    int thread;
  };

  template <class Body>
  void forEachRound(int64_t mostTiles, const Body& body) const {
    parallelTasks(tileParts_ * targetParts_, [&](int64_t task, int thread) {
      const int64_t part = task / targetParts_;
      const Range tiles = cut({0, tiling_.tiles()}, products_.stripRows, tileParts_, part);
      const Range targets = cut({0, tiling_.targets()}, panel_, targetParts_, task % targetParts_);
      for (int64_t round = 0, rounds = ceilDiv(tiles.count, mostTiles); round < rounds; ++round) {
        body(Round{cut(tiles, products_.stripRows, rounds, round), targets, part, thread});
      }
    });
  }

  /// Multiplies any number of rows by one panel. Each strip prefetches its share of the next panel.
  void multiply(Strip strip, const float* nextPanel) const {
    const int64_t rows = strip.rows;
    Upcoming share{nextPanel, strip.depth * panel_ / ceilDiv(rows, products_.stripRows)};
    strip.upcoming = {&share, 1};
    for (int64_t row = 0; row < rows; row += products_.stripRows, share.start += share.floats) {
      strip.rows = std::min(products_.stripRows, rows - row);
      products_.multiply(strip);
      strip.a = strip.a.from(strip.rows, 0);
      strip.c += strip.rows * strip.cStride;
    }
  }

  const TileRoutines& products_ = tileRoutines();
  const WinogradRoutines& transforms_ = winogradRoutines();
  const int64_t panel_ = products_.panelColumns;
  /// An aligned run of this many target channels lies in one panel, and in one block of the weights.
  const int64_t piece_ = std::gcd(panel_, kBlock);
  WinogradTiling tiling_;
  int threads_;
  int64_t tileParts_ = 1;
  int64_t targetParts_ = 1;
};

/// The forward pass and the input's gradient. All the weights are transformed first, straight into packed panels.
class ImageKernel final : public WinogradKernel {
 public:
  ImageKernel(const KernelSpec& spec, int threads) : WinogradKernel(convolutionOf(spec.node), threads) {
    chooseTasks(kRoundTiles, /*partsPerThread=*/8);
    if (spec.node.op != Op::Fused) return;
    threadFloats_ += tileFloats_ + epilogue_.emplace(spec).scratchBytes() / kFloatBytes;
  }

  int64_t scratchBytes() const override { return (kPoints * weightDistance_ + threads_ * threadFloats_) * kFloatBytes; }

  void run(const KernelArguments& arguments) override {
    const Spaced weights{reinterpret_cast<float*>(arguments.scratch), weightDistance_};
    parallelTasks(ceilDiv(tiling_.targets(), panel_),
                  [&](int64_t panel, int /*thread*/) { transformPanel(weights, arguments.floats(1), panel * panel_); });
    forEachRound(roundTiles_, [&](const Round& round) {
      const Spaced points{weights[kPoints] + round.thread * threadFloats_, pointDistance_};
      convolve(arguments.floats(0), weights, points, round.tiles, round.targets);
      if (epilogue_) return finishTiles(arguments, points, round.tiles, round.targets);
      storeTiles(arguments.floats(2), points, round.tiles, round.targets);
    });
  }

 private:
  void transformPanel(Spaced packed, float* weights, int64_t first) const {
    for (int64_t source = 0; source < tiling_.sources(); ++source) {
      const Spaced row = packed + (first * tiling_.sources() + source * panel_);
      for (int64_t column = 0; column < std::min(panel_, tiling_.targets() - first); column += piece_) {
        transforms_.fromWindow(row + column, tiling_.window(weights, source, first + column), piece_);
      }
    }
  }

  /// The patches' points start one place late, so that each product can replace the operand of the one before.
  void convolve(float* source, Spaced weights, Spaced points, Range tiles, Range targets) {
    const int64_t depth = tiling_.sources();
    for (int64_t i = 0; i < tiles.count; ++i) {
      transforms_.fromPatch(points + (points.distance + i * tileStride_), tiling_.patch(source, tiles.first + i),
                            depth);
    }
    for (int point = 0; point < kPoints; ++point) {
      for (int64_t column = 0; column < targets.count; column += panel_) {
        const float* panel = weights[point] + (targets.first + column) * depth;
        const bool isLast = column + panel_ >= targets.count;
        multiply({.a = {points[point + 1], tileStride_, 1},
                  .packedB = panel,
                  .rows = tiles.count,
                  .columns = std::min(panel_, targets.count - column),
                  .depth = depth,
                  .c = points[point] + column,
                  .cStride = tileStride_},
                 isLast ? weights[point + 1] + targets.first * depth : panel + panel_ * depth);
      }
    }
  }

  void storeTiles(float* target, Spaced points, Range tiles, Range targets) {
    for (int64_t i = 0; i < tiles.count; ++i) {
      Pixels tile = tiling_.tile(target, tiles.first + i, /*outside=*/points[kPoints]);
      tile.firstChannel = targets.first;
      transforms_.toTile(tile, points + i * tileStride_, targets.count);
    }
  }

  /// Neighbouring tiles are put side by side, so that the epilogue gets long rows.
  void finishTiles(const KernelArguments& arguments, Spaced points, Range tiles, Range targets) const {
    float* pixels = points[kPoints + 1];
    ConvolutionEpilogue::Task task(*epilogue_, arguments, reinterpret_cast<std::byte*>(pixels + tileFloats_));
    const int64_t rowFloats = finishedTiles_ * kTileSide * targets.count;
    for (int64_t done = 0; done < tiles.count;) {
      const WinogradTiling::Area area =
          tiling_.areaOf(tiles.first + done, std::min(finishedTiles_, tiles.count - done));
      for (int64_t column = 0; column < area.columns; column += kTileSide, ++done) {
        Pixels tile{};
        for (int i = 0; i < kTileSide * kTileSide; ++i) {
          tile.addresses[i] = pixels + i / kTileSide * rowFloats + (column + i % kTileSide) * targets.count;
        }
        transforms_.toTile(tile, points + done * tileStride_, targets.count);
      }
      for (int64_t row = 0; row < area.rows; ++row) {
        task.finish({pixels + row * rowFloats, targets.count, area.firstPixel + row * area.rowStride, area.columns,
                     targets.first, targets.count});
      }
    }
  }

  std::optional<ConvolutionEpilogue> epilogue_;
  /// The tiles that are finished together: as many as leave the epilogue space in the L1 cache.
  const int64_t finishedTiles_ = ceilDiv(128, tiling_.targets());
  const int64_t tileFloats_ = finishedTiles_ * kTileSide * kTileSide * tiling_.targets();
  const int64_t weightDistance_ = products_.packedSize(tiling_.sources(), tiling_.targets()) + kSkew;
  const int64_t tileStride_ = std::max(tiling_.sources(), tiling_.targets()) + kSkew;
  const int64_t roundTiles_ = hasSmallSecondLevelCache() ? kRoundTiles / 2 : kRoundTiles;
  const int64_t pointDistance_ = roundTiles_ * tileStride_ + kSkew;
  int64_t threadFloats_ = (kPoints + 1) * pointDistance_;
};

/// The weights' gradient. Each range of tiles has sums of its own, which are added up in a fixed order.
class WeightKernel final : public WinogradKernel {
 public:
  WeightKernel(const Node& node, int threads) : WinogradKernel(node, threads), weights_(node.types[0].size()) {
    // With fewer tiles in a range, clearing and adding up its sums would take a noticeable share of the time.
    chooseTasks(/*fewestTiles=*/2 * kRoundTiles, /*partsPerThread=*/2);
    const int64_t panels = ceilDiv(ceilDiv(tiling_.targets(), panel_), targetParts_);
    threadFloats_ = kPoints * (productDistance_ + bands_ * bandDistance_ + panels * panelDistance_);
  }

  int64_t scratchBytes() const override {
    return ((tileParts_ - 1) * weights_ + threads_ * threadFloats_) * kFloatBytes;
  }

  void run(const KernelArguments& arguments) override {
    auto* scratch = reinterpret_cast<float*>(arguments.scratch);
    const auto sumsOf = [&](int64_t part) { return part == 0 ? arguments.floats(2) : scratch + (part - 1) * weights_; };
    parallelTasks(tileParts_, [&](int64_t part, int /*thread*/) { std::fill_n(sumsOf(part), weights_, 0.0F); });
    forEachRound(kRoundTiles, [&](const Round& round) {
      float* own = scratch + (tileParts_ - 1) * weights_ + round.thread * threadFloats_;
      transform(own, arguments.floats(0), arguments.floats(1), round.tiles, round.targets);
      correlate(sumsOf(round.tilePart), own, round.tiles.count, round.targets);
    });
    for (int64_t part = 1; part < tileParts_; ++part) addTo_(sumsOf(0), sumsOf(part), weights_);
  }

 private:
  /// The source channels of one product.
  static constexpr int64_t kBand = 32;

  // A thread's scratch memory holds the points of one product, then of each band of the patches, then of each panel of
  // the tiles.
  Spaced bandIn(float* scratch, int64_t band) const {
    return {scratch + kPoints * (productDistance_ + band * bandDistance_), bandDistance_};
  }
  Spaced panelIn(float* scratch, int64_t panel) const {
    return {bandIn(scratch, bands_).first + kPoints * panel * panelDistance_, panelDistance_};
  }

  void transform(float* scratch, float* source, float* target, Range tiles, Range targets) {
    for (int64_t i = 0; i < tiles.count; ++i) {
      Pixels patch = tiling_.patch(source, tiles.first + i);
      for (int64_t band = 0; band < bands_; ++band) {
        patch.firstChannel = band * kBand;
        transforms_.fromPatch(bandIn(scratch, band) + i * kBand, patch,
                              std::min(kBand, tiling_.sources() - band * kBand));
      }
      Pixels tile = tiling_.tile(target, tiles.first + i);
      for (int64_t panel = 0; panel * panel_ < targets.count; ++panel) {
        tile.firstChannel = targets.first + panel * panel_;
        transforms_.fromTile(panelIn(scratch, panel) + i * panel_, tile,
                             std::min(panel_, targets.count - panel * panel_));
      }
    }
  }

  void correlate(float* sums, float* scratch, int64_t tiles, Range targets) const {
    const Spaced products{scratch, productDistance_};
    for (int64_t column = 0; column < targets.count; column += panel_) {
      for (int64_t source = 0; source < tiling_.sources(); source += kBand) {
        const Spaced band = bandIn(scratch, source / kBand);
        const Spaced panel = panelIn(scratch, column / panel_);
        const int64_t rows = std::min(kBand, tiling_.sources() - source);
        const int64_t columns = std::min(panel_, targets.count - column);
        for (int point = 0; point < kPoints; ++point) {
          multiply({{band[point], 1, kBand}, panel[point], rows, columns, tiles, products[point], panel_},
                   panel[point + 1]);
        }
        for (int64_t row = 0; row < rows; ++row) {
          for (int64_t at = 0; at < columns; at += piece_) {
            transforms_.addToWindow(tiling_.window(sums, source + row, targets.first + column + at),
                                    products + (row * panel_ + at), piece_);
          }
        }
      }
    }
  }

  decltype(RowRoutines::addTo) addTo_ = rowRoutines().addTo;
  const int64_t bands_ = ceilDiv(tiling_.sources(), kBand);
  const int64_t bandDistance_ = kRoundTiles * kBand + kSkew;
  const int64_t panelDistance_ = kRoundTiles * panel_ + kSkew;
  const int64_t productDistance_ = kBand * panel_ + kSkew;
  int64_t weights_;
  int64_t threadFloats_ = 0;
};

/// The transforms pay only if many channels share each tile's transform, a whole round of tiles shares the weights'
/// transform, and the tiles lie mostly inside the images.
bool accepts(const Node& node) {
  if (!isConvolution(node.op) || !isAllFloat32(node)) return false;
  const auto [input, output, window, strides, dilations, padding] = SlidingWindow(node);
  if (window != Shape(2, kWindowSide) || strides != Ints{1, 1} || dilations != Ints{1, 1}) return false;
  if (node.attributes.integer("groups") != 1 || elementCount(input) == 0) return false;
  const auto fillsBlocks = [](int64_t channels) { return channels >= 2 * kBlock && channels % kBlock == 0; };
  constexpr int64_t kFewestPixelsPerTile = 10;
  return fillsBlocks(input[1]) && fillsBlocks(output[1]) && countTiles(output) >= kRoundTiles &&
         output[0] * output[2] * output[3] >= countTiles(output) * kFewestPixelsPerTile;
}

std::unique_ptr<Kernel> make(const KernelSpec& spec, int threads) {
  if (spec.node.op == Op::ConvWeightGrad) return std::make_unique<WeightKernel>(spec.node, threads);
  return std::make_unique<ImageKernel>(spec, threads);
}

std::optional<Packing> packing(const Node& node, size_t slot) {
  if (slot != (node.op == Op::ConvWeightGrad ? 2 : 1)) return std::nullopt;
  return WinogradTiling(node).packing();
}

}  // namespace

const KernelFamily kWinogradKernels = {accepts, make, everySlot<Form::ChannelsLast>, nullptr, packing};

}  // namespace onnxfit::cpu
