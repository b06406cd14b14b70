// Copies of floats into another order. They go in blocks of the two axes along which the source and the result run,
// which may be as small as a convolution's 16 x 16 channels, so there is no tile program in between.
#include <algorithm>

#include "backends/cpu/kernels.h"
#include "backends/cpu/simd/tiles.h"
#include "backends/cpu/threads.h"
#include "backends/cpu/tile_copy.h"
#include "layout/view.h"

namespace onnxfit::cpu {
namespace {

constexpr int64_t kBlockElements = 4096;
/// Keeps the source's cache lines in L1 until all their elements have been used.
constexpr int64_t kWidestTransposition = 64;

/// At least two axes, in the result's order, with neighbours merged where both tensors allow.
std::vector<CopyAxis> axesOf(const KernelSpec& spec) {
  std::vector<CopyAxis> axes;
  for (int64_t axis : memoryOrder(spec.strides[1])) {
    CopyAxis next{spec.node.types[0].shape[axis], spec.strides[0][axis], spec.strides[1][axis]};
    if (next.size == 1) continue;
    if (!axes.empty() && axes.back().from == next.from * next.size) {
      next.size *= axes.back().size;
      axes.pop_back();
    }
    axes.push_back(next);
  }
  while (axes.size() < 2) axes.insert(axes.begin(), {1, 0, 1});
  return axes;
}

class RepackKernel final : public Kernel {
 public:
  RepackKernel(const KernelSpec& spec, int threads) : outer_(axesOf(spec)), columns_(outer_.back()) {
    outer_.pop_back();
    // A block of a few elements costs more to find than to copy.
    const auto nearest = std::ranges::min_element(outer_, {}, [&](const CopyAxis& axis) {
      return std::pair(-std::min<int64_t>(axis.size * columns_.size, 64), std::abs(axis.from));
    });
    rows_ = *nearest;
    outer_.erase(nearest);
    width_ = std::min(columns_.size, std::abs(columns_.from) <= 1 ? kBlockElements : kWidestTransposition);
    height_ = std::min(rows_.size, kBlockElements / width_ / 4 * 4 + 4);
    int64_t blocks = ceilDiv(rows_.size, height_) * ceilDiv(columns_.size, width_);
    for (const CopyAxis& axis : outer_) blocks *= axis.size;
    partition_ = Partition(blocks, height_ * width_, threads);
  }

  void run(const KernelArguments& arguments) override {
    const int64_t across = ceilDiv(columns_.size, width_);
    const int64_t down = ceilDiv(rows_.size, height_);
    partition_.forEach([&](int64_t block) {
      const int64_t column = takeDigit(block, across) * width_;
      const int64_t row = takeDigit(block, down) * height_;
      const float* from = arguments.floats(0) + row * rows_.from + column * columns_.from;
      float* to = arguments.floats(1) + row * rows_.to + column;
      for (auto axis = outer_.rbegin(); axis != outer_.rend(); ++axis) {
        const int64_t index = takeDigit(block, axis->size);
        from += index * axis->from;
        to += index * axis->to;
      }
      copyBlock_(to, rows_.to, {from, rows_.from, columns_.from}, std::min(height_, rows_.size - row),
                 std::min(width_, columns_.size - column));
    });
  }

 private:
  /// On older processors a 64-bit division takes about as long as copying a small block.
  static int64_t takeDigit(int64_t& number, int64_t base) {
    const int64_t whole = number;
    number = ((whole | base) >> 32) == 0 ? static_cast<uint32_t>(whole) / static_cast<uint32_t>(base) : whole / base;
    return whole - number * base;
  }

  decltype(TileRoutines::copyBlock) copyBlock_ = tileRoutines().copyBlock;
  std::vector<CopyAxis> outer_;
  CopyAxis columns_;
  CopyAxis rows_{};
  int64_t width_ = 0;
  int64_t height_ = 0;
  Partition partition_;
};

bool accepts(const Node& node) { return node.op == Op::Copy && isAllFloat32(node); }

/// In place, operand and result have the same strides, so each element is copied onto itself.
bool canOverwrite(const Node& /*node*/, size_t /*operand*/, size_t /*result*/) { return true; }

}  // namespace

const KernelFamily kRepackKernels = {accepts, makeKernel<RepackKernel>, nullptr, canOverwrite};

}  // namespace onnxfit::cpu
