// Softmax with a line in each lane of a vector, for lines that are short or not contiguous, such as an image's classes.
#include <algorithm>

#include "backends/cpu/kernels.h"
#include "backends/cpu/simd/rows.h"
#include "backends/cpu/simd/tiles.h"
#include "backends/cpu/threads.h"
#include "layout/view.h"

namespace onnxfit::cpu {
namespace {

class SoftmaxAcrossKernel final : public Kernel {
 public:
  SoftmaxAcrossKernel(const KernelSpec& spec, int threads)
      : isBackward_(spec.node.op == Op::SoftmaxGrad),
        threads_(threads),
        length_(spec.node.types[0].shape.back()),
        width_(std::clamp<int64_t>(2048 / length_ / 16 * 16, 16, 512)) {
    for (const Ints& strides : spec.strides) steps_.push_back(strides.back());
    const Shape& shape = spec.node.types[0].shape;
    for (const int64_t axis : memoryOrder(spec.strides.back())) {
      if (axis + 1 == std::ssize(shape) || shape[axis] == 1) continue;
      Axis next{shape[axis], {}};
      for (const Ints& strides : spec.strides) next.strides.push_back(strides[axis]);
      const auto follows = [&](int64_t outer, int64_t inner) { return outer == inner * next.size; };
      if (!axes_.empty() && std::ranges::equal(axes_.back().strides, next.strides, follows)) {
        next.size *= axes_.back().size;
        axes_.pop_back();
      }
      axes_.push_back(next);
    }
    if (axes_.empty()) axes_.push_back({1, Ints(steps_.size())});
    const int64_t lines = axes_.back().size;
    partition_ = Partition(elementCount(shape) / length_ / lines * ceilDiv(lines, width_),
                           std::min(lines, width_) * length_, threads);
  }

  int64_t scratchBytes() const override { return threads_ * 2 * length_ * width_ * int64_t{sizeof(float)}; }

  void run(const KernelArguments& arguments) override {
    parallelTasks(partition_.tasks(), [&](int64_t task, int thread) {
      float* buffers = reinterpret_cast<float*>(arguments.scratch) + int64_t{2} * thread * length_ * width_;
      for (int64_t block = partition_.begin(task); block < partition_.end(task); ++block)
        runBlock(arguments, block, buffers);
    });
  }

 private:
  /// Axes that every tensor crosses at an even pace are merged into one. The last has the lines of a block.
  struct Axis {
    int64_t size;
    Ints strides;  ///< By slot.
  };

  void runBlock(const KernelArguments& arguments, int64_t block, float* buffers) const {
    const int64_t across = ceilDiv(axes_.back().size, width_);
    const int64_t first = block % across * width_;
    const int64_t lines = std::min(width_, axes_.back().size - first);
    const auto matrixOf = [&](size_t slot) {
      int64_t offset = first * axes_.back().strides[slot];
      for (int64_t axis = std::ssize(axes_) - 2, rest = block / across; axis >= 0; rest /= axes_[axis--].size)
        offset += rest % axes_[axis].size * axes_[axis].strides[slot];
      return Matrix{arguments.floats(slot) + offset, steps_[slot], axes_.back().strides[slot]};
    };
    float* second = buffers + length_ * width_;
    copyBlock_(buffers, width_, matrixOf(0), length_, lines);
    if (isBackward_) copyBlock_(second, width_, matrixOf(1), length_, lines);
    isBackward_ ? rows_.softmaxGradAcross(buffers, second, width_, length_, lines)
                : rows_.softmaxAcross(buffers, width_, length_, lines);
    const Matrix result = matrixOf(steps_.size() - 1);
    auto* to = const_cast<float*>(result.data);
    if (result.columnStride == 1 || lines == 1)
      return copyBlock_(to, result.rowStride, {buffers, width_, 1}, length_, lines);
    for (int64_t i = 0; i < length_; ++i) {
      for (int64_t line = 0; line < lines; ++line)
        to[i * result.rowStride + line * result.columnStride] = buffers[i * width_ + line];
    }
  }

  const RowRoutines& rows_ = rowRoutines();
  decltype(TileRoutines::copyBlock) copyBlock_ = tileRoutines().copyBlock;
  bool isBackward_;
  int threads_;
  int64_t length_;
  int64_t width_;  // The lines in a block.
  Ints steps_;     // Along a line, by slot.
  std::vector<Axis> axes_;
  Partition partition_;
};

}  // namespace

std::unique_ptr<Kernel> makeSoftmaxAcross(const KernelSpec& spec, int threads) {
  return std::make_unique<SoftmaxAcrossKernel>(spec, threads);
}

}  // namespace onnxfit::cpu
