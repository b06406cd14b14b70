#include "backends/cpu/product.h"

#include <algorithm>
#include <utility>

namespace onnxfit::cpu {
namespace {

/// Bounds the partial sums that a thread keeps between slices of the depth.
constexpr int64_t kBlockRows = 2048;
constexpr int64_t kGroupRows = TileRoutines::kGroupRows;

/// The packed part of b takes 600 KB of a 1 MB L2 cache, or half that of a smaller one. The rest is for what streams
/// through. Unlike the depth of a block, its width has no effect on rounding.
int64_t widestBlock() { return hasSmallSecondLevelCache() ? 192 : 384; }

}  // namespace

void PrefetchList::add(Matrix block, int64_t rows, int64_t columns) {
  if (block.columnStride != 1 && block.rowStride == 1) return add(block.transposed(), columns, rows);
  if (block.columnStride != 1 || block.rowStride == 0 || columns <= 0 || rows <= 0) return;
  // Each range costs a loop of its own.
  if (block.rowStride == columns && columns < 256) columns *= std::exchange(rows, 1);
  for (int64_t row = 0; row < rows && size_ < ranges_.size(); ++row) ranges_[size_++] = {block.at(row, 0), columns};
}

BlockedProduct::BlockedProduct(const Spec& spec, int threads)
    : spec_(spec), tiles_(tileRoutines(spec.factors)), threads_(threads), blockDepth_(blockDepthOf(spec.depth)) {
  chooseBlocks();
  const int64_t height = tiles_.stripRows;
  const bool finishes = spec.finishedElements > 0;
  // The epilogue of a narrow result takes many rows at once, or its calls would cost more than its arithmetic.
  const bool isNarrow = spec.columns <= blockColumns_ && spec.columns * height <= spec.finishedElements;
  sumStride_ = isNarrow ? spec.columns : blockColumns_;
  finishedRows_ = isNarrow ? spec.finishedElements / spec.columns / height * height : height;
  const Ints floats = {tiles_.packedSize(blockDepth_, blockColumns_),
                       (blockDepth_ + 2 * kSlack) * kGroupRows,
                       finishes ? finishedRows_ * sumStride_ : 0,
                       finishes && spec.depth > blockDepth_ ? blockRows_ * blockColumns_ : 0,
                       spec.gathersB ? blockDepth_ * (kGatheredColumns + kSlack) : 0,
                       ceilDiv(spec.ownBytes, sizeof(float))};
  for (size_t i = 0; i < kParts; ++i) offsets_[i + 1] = offsets_[i] + roundUp(floats[i], 16);
}

// Finds the grid whose busiest thread has the least to do. Each block pays for packing or streaming its operands.
void BlockedProduct::chooseBlocks() {
  const int64_t batch = spec_.batch;
  const int64_t rows = spec_.rows;
  const int64_t columns = spec_.columns;
  const bool isSmall = batch * std::max<int64_t>(rows, 4) * std::max<int64_t>(columns, 16) * spec_.depth < (1 << 19);
  const int64_t workers = isSmall ? 1 : threads_;
  // A shallow product is bound by memory, and streams it best in whole rows.
  const int64_t widest =
      widestBlock() * std::clamp<int64_t>(kDeepestBlock / blockDepth_ * (tiles_.multipliesPairs ? 2 : 1), 1, 8);
  const int64_t fewestAcross = ceilDiv(columns, widest);
  const int64_t fewestDown = ceilDiv(rows, kBlockRows);
  double best = 0;
  for (int64_t across = fewestAcross; across < fewestAcross + workers; ++across) {
    for (int64_t down = fewestDown; down < fewestDown + workers; ++down) {
      const int64_t width = roundUp(ceilDiv(columns, across), tiles_.panelColumns);
      const int64_t height = roundUp(ceilDiv(rows, down), tiles_.stripRows);
      const int64_t rounds = ceilDiv(batch * ceilDiv(columns, width) * ceilDiv(rows, height), workers);
      const int64_t costOfRow = spec_.packsA || spec_.gathersA || tiles_.multipliesPairs ? 24 : 8;
      const auto cost = static_cast<double>(rounds) * static_cast<double>((width + costOfRow) * (height + 24));
      if (best != 0 && cost >= best) continue;
      best = cost;
      blockColumns_ = width;
      blockRows_ = height;
    }
  }
  // Cores that share their hardware run at different speeds. So the last block of each thread is cut in two, and the
  // small pieces go to whichever threads finish first.
  blocks_ = batch * ceilDiv(rows, blockRows_) * ceilDiv(columns, blockColumns_);
  if (workers == 1 || blocks_ == 0) return;
  shares_ = std::min(blocks_, workers);
  wholeTasks_ = std::min<int64_t>(ceilDiv(blocks_, shares_) - 1, 64);
}

Block BlockedProduct::blockAt(int64_t index) const {
  const int64_t across = ceilDiv(spec_.columns, blockColumns_);
  const int64_t down = ceilDiv(spec_.rows, blockRows_);
  const int64_t row = index / across % down * blockRows_;
  const int64_t column = index % across * blockColumns_;
  return {index / (down * across), row, column, std::min(blockRows_, spec_.rows - row),
          std::min(blockColumns_, spec_.columns - column)};
}

// Into three quarters and a rest, which may be empty. Both pieces read the cheaper operand whole.
std::array<Block, 2> BlockedProduct::cut(const Block& block) const {
  Block large = block;
  Block small = block;
  if (block.rows > (spec_.packsA || spec_.gathersA || tiles_.multipliesPairs ? 1 : 2) * block.columns) {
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

int64_t BlockedProduct::packedFloats() const {
  return ceilDiv(spec_.depth, blockDepth_) * tiles_.packedSize(blockDepth_, spec_.columns);
}

void BlockedProduct::packAll(float* packed, Matrix b) const {
  const int64_t across = ceilDiv(spec_.columns, kGatheredColumns);
  parallelTasks(ceilDiv(spec_.depth, blockDepth_) * across, [&](int64_t task, int /*thread*/) {
    const int64_t k = task / across * blockDepth_;
    const int64_t depth = std::min(blockDepth_, spec_.depth - k);
    const int64_t column = task % across * kGatheredColumns;
    float* slice = packed + task / across * tiles_.packedSize(blockDepth_, spec_.columns);
    tiles_.packPanels(slice + tiles_.packedSize(depth, column), b.from(k, column), depth,
                      std::min(kGatheredColumns, spec_.columns - column));
  });
}

// The strip of a slice of a that starts at `row`, which is gathered or packed with its group if need be.
Matrix BlockedProduct::supplyA(const ProductOperands& operands, const Block& slice, int64_t row, float* buffer,
                               PrefetchList& upcoming) const {
  const int64_t height = tiles_.stripRows;
  const int64_t depth = slice.columns;
  if (spec_.gathersA) {
    const int64_t stride = roundUp(depth, kSlack) + kSlack;
    const int64_t group = depth <= kDeepestBlock / 4 ? kGroupRows : height;
    if (row % group == 0)
      operands.gatherRows(
          buffer, stride,
          {slice.batch, slice.firstRow + row, slice.firstColumn, std::min(group, slice.rows - row), depth});
    return {buffer + row % group * stride, stride, 1};
  }
  const Matrix a = operands.a.from(slice.firstRow, slice.firstColumn);
  if (!spec_.packsA) {
    upcoming.add(a.from(row + height, 0), std::min(height, slice.rows - row - height), depth);
    return a.from(row, 0);
  }
  const int64_t inGroup = row % kGroupRows;
  if (inGroup == 0) tiles_.packStrips(buffer, a.from(row, 0), std::min(kGroupRows, slice.rows - row), depth);
  // Each strip of a group fetches its share of the next group's columns.
  const int64_t nextGroup = row - inGroup + kGroupRows;
  const int64_t first = depth * inGroup / kGroupRows;
  upcoming.add(a.from(nextGroup, first), std::min(kGroupRows, slice.rows - nextGroup),
               depth * (inGroup + height) / kGroupRows - first);
  return tiles_.stripOf(buffer, inGroup, depth);
}

const float* BlockedProduct::supplyB(const ProductOperands& operands, const Block& slice, std::byte* scratch) const {
  const auto [batch, k, firstColumn, depth, columns] = slice;
  if (operands.packedB != nullptr) {
    return operands.packedB + k / blockDepth_ * tiles_.packedSize(blockDepth_, spec_.columns) +
           tiles_.packedSize(depth, firstColumn);
  }
  float* packed = part(scratch, kPackedB);
  if (!spec_.gathersB) tiles_.packPanels(packed, operands.b.from(k, firstColumn), depth, columns);
  const int64_t most = spec_.gathersPanels ? tiles_.panelColumns : kGatheredColumns;
  for (int64_t done = 0; spec_.gathersB && done < columns; done += most) {
    const Block some = {batch, k, firstColumn + done, depth, std::min(most, columns - done)};
    tiles_.packPanels(packed + tiles_.packedSize(depth, done), operands.gatherColumns(part(scratch, kGatheredB), some),
                      depth, some.columns);
  }
  return packed;
}

void BlockedProduct::multiplyBlock(const Block& block, ProductOperands& operands, std::byte* scratch) const {
  const auto [batch, firstRow, firstColumn, rows, columns] = block;
  const bool hasEpilogue = spec_.finishedElements > 0;
  const Matrix sums =
      hasEpilogue ? Matrix{part(scratch, kPartials), sumStride_, 1} : operands.c.from(firstRow, firstColumn);
  float* finished = part(scratch, kFinishedStrip);
  const int64_t height = tiles_.stripRows;
  const int64_t depth = operands.depth > 0 ? operands.depth : spec_.depth;
  PrefetchList upcoming;

  for (int64_t k = 0; k < depth; k += blockDepth_) {
    Strip strip{.columns = columns, .depth = std::min(blockDepth_, depth - k), .cStride = sums.rowStride};
    strip.packedB = supplyB(operands, {batch, k, firstColumn, strip.depth, columns}, scratch);
    const bool finishes = hasEpilogue && k + strip.depth == depth;
    for (int64_t row = 0; row < rows; row += height) {
      strip.rows = std::min(height, rows - row);
      strip.initial = k > 0 ? sums.at(row, 0) : nullptr;
      const int64_t waiting = row % finishedRows_;
      strip.c = finishes ? finished + waiting * sumStride_ : const_cast<float*>(sums.at(row, 0));

      upcoming.clear();
      if (finishes) operands.prefetch(upcoming, {batch, firstRow + row, firstColumn, strip.rows, columns});
      strip.a = supplyA(operands, {batch, firstRow, k, rows, strip.depth}, row, part(scratch, kPackedA), upcoming);
      if (k > 0 || !finishes) upcoming.add(sums.from(row + height, 0), std::min(height, rows - row - height), columns);
      strip.upcoming = upcoming.ranges();

      tiles_.multiply(strip);
      if (!finishes || (waiting + height < finishedRows_ && row + height < rows)) continue;
      operands.finish(finished, sumStride_,
                      {batch, firstRow + row - waiting, firstColumn, waiting + strip.rows, columns});
    }
  }
}

void BlockedProduct::multiply(const Block& block, ProductOperands& operands, std::byte* scratch) const {
  for (int64_t row = 0; row < block.rows; row += blockRows_) {
    for (int64_t column = 0; column < block.columns; column += blockColumns_) {
      multiplyBlock({block.batch, block.firstRow + row, block.firstColumn + column,
                     std::min(blockRows_, block.rows - row), std::min(blockColumns_, block.columns - column)},
                    operands, scratch);
    }
  }
}

}  // namespace onnxfit::cpu
