// Matrix products at any strides, with an optional elementwise epilogue.
//
// A task is a block of the result. For each slice of the depth it packs its part of b, which then stays in the L2
// cache, and multiplies strips of a with it. A finished strip goes through the epilogue while still in L1. All that
// the next strip will touch is prefetched from inside the multiplication, so the epilogue's memory traffic, even a
// whole optimizer update's, hides behind arithmetic.
#include <unistd.h>

#include <algorithm>
#include <array>

#include "backends/cpu/kernels.h"
#include "backends/cpu/narrow.h"
#include "backends/cpu/simd/tiles.h"
#include "backends/cpu/threads.h"
#include "backends/cpu/tile_program.h"

namespace onnxfit::cpu {
namespace {

constexpr int64_t kBlockDepth = 384;
/// Bounds the partial sums that a thread keeps between slices of the depth.
constexpr int64_t kBlockRows = 2048;
/// Rows of a transposed `a` that are packed together: whole cache lines, and whole strips.
constexpr int64_t kGroupRows = 48;
/// Whole panels on any processor, and whole blocks of most quantised weights.
constexpr int64_t kWidenedColumns = 192;
constexpr int64_t kFloatBytes = sizeof(float);

/// The packed part of b takes 600 KB of a 1 MB L2 cache, or half that of a smaller one. The rest is for what streams
/// through. Unlike the depth of a block, its width has no effect on rounding.
int64_t widestBlock() {
  static const int64_t kCacheBytes = sysconf(_SC_LEVEL2_CACHE_SIZE);
  return kCacheBytes > 0 && kCacheBytes < (1 << 20) ? 192 : 384;
}

/// The memory that one strip's multiplication prefetches.
class PrefetchList {
 public:
  void clear() { size_ = 0; }
  std::span<const Upcoming> ranges() const { return {ranges_.data(), size_}; }

  /// Adds a block of a matrix, if its rows or its columns are contiguous.
  void add(Matrix block, int64_t rows, int64_t columns) {
    if (block.columnStride != 1 && block.rowStride == 1) return add(block.transposed(), columns, rows);
    if (block.columnStride != 1 || block.rowStride == 0 || columns <= 0) return;
    for (int64_t row = 0; row < rows && size_ < ranges_.size(); ++row) ranges_[size_++] = {block.at(row, 0), columns};
  }

 private:
  size_t size_ = 0;
  std::array<Upcoming, 256> ranges_;
};

class MatMulKernel final : public Kernel {
 public:
  MatMulKernel(const KernelSpec& spec, int threads, std::optional<NarrowFactor> narrow = {})
      : strides_(spec.strides), threads_(threads), narrow_(std::move(narrow)) {
    const Value a = spec.node.operands[0];
    batchShape_ = sublist(a.shape(), 0, a.rank() - 2);
    rows_ = a.dim(-2);
    depth_ = a.dim(-1);
    columns_ = spec.node.operands[1].dim(-1);
    if (spec.node.op == Op::Fused) epilogue_.emplace(spec);
    chooseBlocks();
    packsA_ = strides_[0].back() != 1;

    const bool keepsPartials = epilogue_ && depth_ > blockDepth_;
    // The epilogue of a narrow result takes many rows at once, or its calls would cost more than its arithmetic.
    const bool isNarrow = epilogue_ && columnBlocks_ == 1 && columns_ * tiles_.stripRows <= epilogue_->tileSize();
    sumStride_ = isNarrow ? columns_ : blockColumns_;
    epilogueRows_ = isNarrow ? epilogue_->tileSize() / columns_ / tiles_.stripRows * tiles_.stripRows : 1;
    const Ints floats = {
        tiles_.packedSize(blockDepth_, blockColumns_),          blockDepth_ * kGroupRows,
        std::max(tiles_.stripRows, epilogueRows_) * sumStride_, keepsPartials ? blockRows_ * blockColumns_ : 0,
        epilogue_ ? epilogue_->frameBytes() / kFloatBytes : 0,  narrow_ ? blockDepth_ * kWidenedColumns : 0};
    for (size_t part = 0; part < kParts; ++part) offsets_[part + 1] = offsets_[part] + roundUp(floats[part], 16);
  }

  int64_t scratchBytes() const override { return threads_ * offsets_.back() * kFloatBytes; }

  void run(const KernelArguments& given) override {
    const KernelArguments arguments = {given.tensors + (narrow_ ? narrow_->extraOperands : 0), given.scratch};
    const int64_t blocks = elementCount(batchShape_) * rowBlocks_ * columnBlocks_;
    // Cores that share their hardware run at different speeds. So the last block of each thread is cut in two, and
    // the small pieces go to whichever threads finish first.
    const int64_t cutBlocks = isSmall_ || threads_ == 1 ? 0 : std::min<int64_t>(blocks, threads_);
    const int64_t wholeBlocks = blocks - cutBlocks;
    const int64_t wholeTasks = std::min<int64_t>(wholeBlocks, isSmall_ ? 1 : int64_t{threads_} * 64);
    parallelTasks(wholeTasks + 2 * cutBlocks, [&](int64_t task, int thread) {
      float* scratch = reinterpret_cast<float*>(arguments.scratch) + thread * offsets_.back();
      if (const int64_t piece = task - wholeTasks; piece >= 0) {
        return multiplyBlock(arguments, cut(blockAt(wholeBlocks + piece % cutBlocks))[piece / cutBlocks], scratch);
      }
      for (int64_t block = wholeBlocks * task / wholeTasks; block < wholeBlocks * (task + 1) / wholeTasks; ++block) {
        multiplyBlock(arguments, blockAt(block), scratch);
      }
    });
  }

 private:
  /// The parts of a thread's scratch memory.
  enum Part : size_t { kPackedB, kPackedA, kFinishedStrip, kPartials, kFrame, kWidened, kParts };

  struct Block {
    int64_t batch;
    int64_t firstRow;
    int64_t firstColumn;
    int64_t rows;
    int64_t columns;
  };

  Block blockAt(int64_t index) const {
    const int64_t row = index / columnBlocks_ % rowBlocks_ * blockRows_;
    const int64_t column = index % columnBlocks_ * blockColumns_;
    return {index / (rowBlocks_ * columnBlocks_), row, column, std::min(blockRows_, rows_ - row),
            std::min(blockColumns_, columns_ - column)};
  }

  /// Cuts a block into three quarters and a rest, which may be empty. Both pieces read the cheaper operand whole.
  std::array<Block, 2> cut(const Block& block) const {
    Block large = block;
    Block small = block;
    if (block.rows > (packsA_ ? 1 : 2) * block.columns) {
      large.rows = std::min(roundUp(block.rows * 3 / 4, kGroupRows), block.rows);
      small.firstRow += large.rows;
      small.rows -= large.rows;
    } else {
      large.columns = std::min(roundUp(block.columns * 3 / 4, tiles_.panelColumns), block.columns);
      small.firstColumn += large.columns;
      small.columns -= large.columns;
    }
    return {large, small};
  }

  void chooseBlocks() {
    const int64_t batch = elementCount(batchShape_);
    isSmall_ = batch * rows_ * columns_ * depth_ < (1 << 18);
    blockDepth_ = roundUp(ceilDiv(depth_, ceilDiv(depth_, kBlockDepth)), 4);
    // Finds the grid whose busiest thread has the least to do. Each block pays for packing or streaming its operands.
    double best = 0;
    // A shallow product is bound by memory, and streams it best in whole rows.
    const int64_t fewestAcross =
        ceilDiv(columns_, widestBlock() * std::clamp<int64_t>(kBlockDepth / blockDepth_, 1, 8));
    const int64_t fewestDown = ceilDiv(rows_, kBlockRows);
    const int64_t workers = isSmall_ ? 1 : threads_;
    for (int64_t across = fewestAcross; across < fewestAcross + workers; ++across) {
      for (int64_t down = fewestDown; down < fewestDown + workers; ++down) {
        const int64_t width = roundUp(ceilDiv(columns_, across), tiles_.panelColumns);
        const int64_t height = roundUp(ceilDiv(rows_, down), tiles_.stripRows);
        const int64_t rounds = ceilDiv(batch * ceilDiv(columns_, width) * ceilDiv(rows_, height), workers);
        const auto cost = static_cast<double>(rounds) * static_cast<double>((width + 8) * (height + 24));
        if (best != 0 && cost >= best) continue;
        best = cost;
        blockColumns_ = width;
        blockRows_ = height;
      }
    }
    rowBlocks_ = ceilDiv(rows_, blockRows_);
    columnBlocks_ = ceilDiv(columns_, blockColumns_);
  }

  Matrix matrixOf(const KernelArguments& arguments, size_t slot, int64_t batch) const {
    const Ints& strides = strides_[slot];
    const float* data = arguments.floats(slot);
    for (int64_t axis = std::ssize(batchShape_) - 1; axis >= 0; batch /= batchShape_[axis--]) {
      data += batch % batchShape_[axis] * strides[axis];
    }
    return {data, strides[strides.size() - 2], strides.back()};
  }

  void prefetchEpilogue(PrefetchList& upcoming, const KernelArguments& arguments, int64_t row, int64_t column,
                        int64_t rows, int64_t columns) const {
    for (size_t stream : epilogue_->fetchedStreams()) {
      if (stream < 2 || epilogue_->elementBytes(stream) != kFloatBytes || strides_[stream][1] != 1) continue;
      upcoming.add(matrixOf(arguments, stream, 0).from(row, column), rows, columns);
    }
  }

  void runEpilogue(TileProgram::Frame& frame, const KernelArguments& arguments, float* sums, const Block& part) const {
    for (int64_t row = 0; row < part.rows; row += epilogueRows_) {
      for (int64_t column = 0; column < part.columns; column += epilogue_->tileSize()) {
        frame.window(0) = {reinterpret_cast<std::byte*>(sums + row * sumStride_ + column), sumStride_, 1};
        for (size_t stream = 2; stream < strides_.size(); ++stream) {
          const Ints& strides = strides_[stream];
          const int64_t offset = (part.firstRow + row) * strides[0] + (part.firstColumn + column) * strides[1];
          frame.window(stream) = {arguments.tensors[stream] + offset * epilogue_->elementBytes(stream), strides[0],
                                  strides[1]};
        }
        frame.run(std::min(epilogueRows_, part.rows - row), std::min(epilogue_->tileSize(), part.columns - column));
      }
    }
  }

  /// Points the strip at its rows of `a`, packing them with their group if need be, and prefetches the next rows.
  void supplyA(Strip& strip, Matrix a, int64_t row, int64_t rows, float* packed, PrefetchList& upcoming) const {
    const int64_t height = tiles_.stripRows;
    if (!packsA_) {
      strip.a = a.from(row, 0);
      upcoming.add(a.from(row + height, 0), std::min(height, rows - row - height), strip.depth);
      return;
    }
    const int64_t inGroup = row % kGroupRows;
    if (inGroup == 0) tiles_.packStrips(packed, a.from(row, 0), std::min(kGroupRows, rows - row), strip.depth);
    strip.a = {packed + inGroup * strip.depth, 1, height};
    // Each strip of a group fetches its share of the next group's columns.
    const int64_t nextGroup = row - inGroup + kGroupRows;
    const int64_t first = strip.depth * inGroup / kGroupRows;
    upcoming.add(a.from(nextGroup, first), std::min(kGroupRows, rows - nextGroup),
                 strip.depth * (inGroup + height) / kGroupRows - first);
  }

  void packB(const KernelArguments& arguments, const Block& block, int64_t k, int64_t depth, float* scratch) const {
    float* packed = scratch + offsets_[kPackedB];
    if (!narrow_)
      return tiles_.packPanels(packed, matrixOf(arguments, 1, block.batch).from(k, block.firstColumn), depth,
                               block.columns);
    const auto& [tensor, width, isTransposed, extra] = *narrow_;
    float* wide = scratch + offsets_[kWidened];
    // A transposed panel stays in L1. The rows of another are short, so several panels share each.
    const int64_t most = isTransposed ? tiles_.panelColumns : kWidenedColumns;
    for (int64_t done = 0; done < block.columns; done += most) {
      const int64_t column = block.firstColumn + done;
      const int64_t columns = std::min(most, block.columns - done);
      isTransposed ? tensor.widen(wide, arguments.tensors - extra, column * width + k, depth, columns, width)
                   : tensor.widen(wide, arguments.tensors - extra, k * width + column, columns, depth, width);
      tiles_.packPanels(packed + tiles_.packedSize(depth, done),
                        isTransposed ? Matrix{wide, 1, depth} : Matrix{wide, columns, 1}, depth, columns);
    }
  }

  void multiplyBlock(const KernelArguments& arguments, const Block& block, float* scratch) const {
    const auto [batch, firstRow, firstColumn, rows, columns] = block;
    if (rows == 0 || columns == 0) return;
    const Matrix a = matrixOf(arguments, 0, batch).from(firstRow, 0);
    const Matrix sums = epilogue_ ? Matrix{scratch + offsets_[kPartials], sumStride_, 1}
                                  : matrixOf(arguments, 2, batch).from(firstRow, firstColumn);
    std::optional<TileProgram::Frame> frame;
    if (epilogue_) frame.emplace(*epilogue_, reinterpret_cast<std::byte*>(scratch + offsets_[kFrame]));
    const int64_t height = tiles_.stripRows;
    PrefetchList upcoming;

    for (int64_t k = 0; k < depth_; k += blockDepth_) {
      Strip strip{
          .packedB = scratch + offsets_[kPackedB], .columns = columns, .depth = std::min(blockDepth_, depth_ - k)};
      const bool finishes = frame && k + strip.depth == depth_;
      packB(arguments, block, k, strip.depth, scratch);
      for (int64_t row = 0; row < rows; row += height) {
        strip.rows = std::min(height, rows - row);
        strip.initial = k > 0 ? sums.at(row, 0) : nullptr;
        const int64_t waiting = row % std::max(epilogueRows_, height);
        strip.c =
            finishes ? scratch + offsets_[kFinishedStrip] + waiting * sumStride_ : const_cast<float*>(sums.at(row, 0));
        strip.cStride = sums.rowStride;

        upcoming.clear();
        if (finishes) prefetchEpilogue(upcoming, arguments, firstRow + row, firstColumn, strip.rows, columns);
        supplyA(strip, a.from(0, k), row, rows, scratch + offsets_[kPackedA], upcoming);
        if (k > 0 || !finishes)
          upcoming.add(sums.from(row + height, 0), std::min(height, rows - row - height), columns);
        strip.upcoming = upcoming.ranges();

        tiles_.multiply(strip);
        if (!finishes || (waiting + height < epilogueRows_ && row + height < rows)) continue;
        runEpilogue(*frame, arguments, scratch + offsets_[kFinishedStrip],
                    {0, firstRow + row - waiting, firstColumn, waiting + strip.rows, columns});
      }
    }
  }

  const TileRoutines& tiles_ = tileRoutines();
  std::vector<Ints> strides_;
  int threads_;
  std::optional<NarrowFactor> narrow_;
  Shape batchShape_;
  int64_t rows_ = 0;
  int64_t columns_ = 0;
  int64_t depth_ = 0;
  int64_t blockRows_ = 0;
  int64_t blockColumns_ = 0;
  int64_t blockDepth_ = 0;
  int64_t rowBlocks_ = 0;
  int64_t columnBlocks_ = 0;
  int64_t sumStride_ = 0;
  int64_t epilogueRows_ = 1;
  bool isSmall_ = false;
  bool packsA_ = false;
  std::optional<TileProgram> epilogue_;
  std::array<int64_t, kParts + 1> offsets_{};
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
