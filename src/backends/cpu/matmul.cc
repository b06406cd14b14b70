// Matrix products at any strides, with an optional elementwise epilogue.
#include <fmt/format.h>

#include <algorithm>

#include "backends/cpu/kernels.h"
#include "backends/cpu/narrow.h"
#include "backends/cpu/product.h"
#include "backends/cpu/tile_program.h"

namespace onnxfit::cpu {
namespace {

constexpr int64_t kFloatBytes = sizeof(float);

class MatMulKernel final : public Kernel {
 public:
  MatMulKernel(const KernelSpec& spec, int threads, std::optional<NarrowFactor> narrow = {})
      : strides_(spec.strides),
        narrow_(std::move(narrow)),
        batchShape_(sublist(spec.node.operands[0].shape(), 0, spec.node.operands[0].rank() - 2)),
        epilogue_(spec.node.op == Op::Fused ? std::optional(TileProgram(spec)) : std::nullopt),
        product_(describe(spec.node), threads) {
    if (narrow_ || !batchShape_.empty()) return;
    preparation_ = {1, product_.packedFloats() * kFloatBytes,
                    fmt::format("{} {} {}", toString(spec.node.operands[1].shape()), toString(strides_[1]),
                                static_cast<int>(describe(spec.node).factors))};
  }

  int64_t scratchBytes() const override { return product_.scratchBytes(); }
  std::optional<Preparation> preparation() const override { return preparation_; }

  void prepare(const KernelArguments& arguments) override {
    product_.packAll(reinterpret_cast<float*>(arguments.prepared), matrixOf(arguments, 1, 0));
  }

  void run(const KernelArguments& given) override {
    const KernelArguments arguments = {given.tensors + (narrow_ ? narrow_->extraOperands : 0), given.scratch,
                                       given.prepared};
    product_.forEachBlock(arguments.scratch, [&](const Block& block, std::byte* scratch) {
      Operands operands(*this, arguments, block.batch, product_.ownPart(scratch));
      product_.multiply(block, operands, scratch);
    });
  }

 private:
  class Operands final : public ProductOperands {
   public:
    Operands(const MatMulKernel& kernel, const KernelArguments& arguments, int64_t batch, std::byte* scratch)
        : kernel_(kernel), arguments_(arguments) {
      a = kernel.matrixOf(arguments, 0, batch);
      b = kernel.matrixOf(arguments, 1, batch);
      packedB = reinterpret_cast<const float*>(arguments.prepared);
      if (kernel.epilogue_) {
        frame_.emplace(*kernel.epilogue_, scratch);
      } else {
        c = kernel.matrixOf(arguments, 2, batch);
      }
    }

    Matrix gatherColumns(float* to, Block part) const override {
      const auto& [tensor, width, isTransposed, extra] = kernel_.narrow_.value();
      const auto [batch, k, column, depth, columns] = part;
      isTransposed ? tensor.widen(to, arguments_.tensors - extra, column * width + k, depth, columns, width)
                   : tensor.widen(to, arguments_.tensors - extra, k * width + column, columns, depth, width);
      return isTransposed ? Matrix{to, 1, depth} : Matrix{to, columns, 1};
    }

    void prefetch(PrefetchList& upcoming, Block part) const override {
      const TileProgram& epilogue = kernel_.epilogue_.value();
      for (const size_t stream : epilogue.fetchedStreams()) {
        if (stream < 2 || epilogue.elementBytes(stream) != kFloatBytes || kernel_.strides_[stream][1] != 1) continue;
        upcoming.add(kernel_.matrixOf(arguments_, stream, 0).from(part.firstRow, part.firstColumn), part.rows,
                     part.columns);
      }
    }

    void finish(float* sums, int64_t stride, Block part) override {
      const TileProgram& epilogue = kernel_.epilogue_.value();
      TileProgram::Frame& frame = frame_.value();
      const int64_t rows = stride == part.columns ? std::max<int64_t>(epilogue.tileSize() / stride, 1) : 1;
      const int64_t most = rows >= part.rows ? rows : 1;
      for (int64_t row = 0; row < part.rows; row += most) {
        for (int64_t column = 0; column < part.columns; column += epilogue.tileSize()) {
          frame.window(0) = {reinterpret_cast<std::byte*>(sums + row * stride + column), stride, 1};
          for (size_t stream = 2; stream < kernel_.strides_.size(); ++stream) {
            const Ints& strides = kernel_.strides_[stream];
            const int64_t offset = (part.firstRow + row) * strides[0] + (part.firstColumn + column) * strides[1];
            frame.window(stream) = {arguments_.tensors[stream] + offset * epilogue.elementBytes(stream), strides[0],
                                    strides[1]};
          }
          frame.run(std::min(most, part.rows - row), std::min(epilogue.tileSize(), part.columns - column));
        }
      }
    }

   private:
    const MatMulKernel& kernel_;
    const KernelArguments& arguments_;
    std::optional<TileProgram::Frame> frame_;
  };

  BlockedProduct::Spec describe(const Node& node) const {
    return {.batch = elementCount(batchShape_),
            .rows = node.operands[0].dim(-2),
            .columns = node.operands[1].dim(-1),
            .depth = node.operands[0].dim(-1),
            .factors = factorsOf(epilogue_ ? *leadingMatMul(node) : node),
            .packsA = strides_[0].back() != 1,
            .gathersB = narrow_.has_value(),
            .gathersPanels = narrow_ && narrow_->isTransposed,
            .finishedElements = epilogue_ ? epilogue_->tileSize() : 0,
            .ownBytes = epilogue_ ? epilogue_->frameBytes() : 0};
  }

  Matrix matrixOf(const KernelArguments& arguments, size_t slot, int64_t batch) const {
    const Ints& strides = strides_[slot];
    const float* data = arguments.floats(slot);
    for (int64_t axis = std::ssize(batchShape_) - 1; axis >= 0; batch /= batchShape_[axis--]) {
      data += batch % batchShape_[axis] * strides[axis];
    }
    return {data, strides[strides.size() - 2], strides.back()};
  }

  std::vector<Ints> strides_;
  std::optional<NarrowFactor> narrow_;
  Shape batchShape_;
  std::optional<TileProgram> epilogue_;
  BlockedProduct product_;
  std::optional<Preparation> preparation_;
};

bool accepts(const Node& node) {
  return (node.op == Op::MatMul && isAllFloat32(node)) || leadingMatMul(node) != nullptr;
}

Form form(const Node& node, size_t slot) { return slot >= node.operands.size() ? Form::ContiguousRows : Form::Any; }

bool canOverwrite(const Node& /*node*/, size_t operand, size_t /*result*/) { return operand >= 2; }

}  // namespace

std::unique_ptr<Kernel> makeMatMul(const KernelSpec& product, int threads, std::optional<NarrowFactor> b) {
  return std::make_unique<MatMulKernel>(product, threads, std::move(b));
}

const KernelFamily kMatMulKernels = {accepts, makeKernel<MatMulKernel>, form, canOverwrite};

}  // namespace onnxfit::cpu
