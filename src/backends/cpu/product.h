// What matrix products and convolutions share.
//
// A task is a block of the result. For each slice of the depth it packs its part of b, which then stays in the L2
// cache, and multiplies strips of a with it. A finished strip goes through the epilogue while still in L1. All that
// the next strip will touch is prefetched from inside the multiplication, so the epilogue's memory traffic, even a
// whole optimizer update's, hides behind arithmetic.
#pragma once

#include <algorithm>
#include <array>

#include "backends/cpu/simd/tiles.h"
#include "backends/cpu/threads.h"

namespace onnxfit::cpu {

/// The memory that one strip's multiplication prefetches.
class PrefetchList {
 public:
  void clear() { size_ = 0; }
  std::span<const Upcoming> ranges() const { return {ranges_.data(), size_}; }
  /// Adds a block of a matrix, if its rows or its columns are contiguous.
  void add(Matrix block, int64_t rows, int64_t columns);

 private:
  size_t size_ = 0;
  std::array<Upcoming, 256> ranges_;
};

/// A part of one product's result.
struct Block {
  int64_t batch;
  int64_t firstRow;
  int64_t firstColumn;
  int64_t rows;
  int64_t columns;
};

/// Where one product's factors come from, and where its sums go. A matrix without data leaves that to a function.
class ProductOperands {
 public:
  virtual ~ProductOperands() = default;

  /// Writes some of a. Each row has room for a vector more.
  virtual void gatherRows(float* /*to*/, int64_t /*stride*/, Block /*part*/) const {}
  /// Writes some of b, in either orientation and with the same room.
  virtual Matrix gatherColumns(float* /*to*/, Block /*part*/) const { return {}; }
  virtual void prefetch(PrefetchList& /*upcoming*/, Block /*part*/) const {}
  virtual void finish(float* /*sums*/, int64_t /*stride*/, Block /*part*/) {}

  Matrix a{};
  Matrix b{};
  Matrix c{};
  const float* packedB = nullptr;  ///< From `packAll`, in place of b.
  int64_t depth = 0;               ///< If it is less than that of the other products.
};

class BlockedProduct {
 public:
  static constexpr int64_t kGatheredColumns = 192;  ///< Whole panels on any processor.
  static constexpr int64_t kSlack = 16;

  struct Spec {
    int64_t batch;
    int64_t rows;
    int64_t columns;
    int64_t depth;
    Factors factors;
    bool packsA = false;  ///< Its rows are not contiguous.
    bool gathersA = false;
    bool gathersB = false;
    bool gathersPanels = false;    ///< One at a time, which then stays in L1.
    int64_t finishedElements = 0;  ///< What `finish` likes to get at once, if it is used.
    int64_t ownBytes = 0;          ///< The operands' scratch memory, for each thread.
  };

  BlockedProduct(const Spec& spec, int threads);

  int64_t threadBytes() const { return offsets_.back() * int64_t{sizeof(float)}; }
  int64_t scratchBytes() const { return threads_ * threadBytes(); }
  /// The operands' part of a thread's scratch memory.
  std::byte* ownPart(std::byte* scratch) const { return reinterpret_cast<std::byte*>(part(scratch, kOwn)); }

  /// Calls `body(block, the thread's scratch memory)` in parallel, for blocks that cover all the results.
  template <class Body>
  void forEachBlock(std::byte* scratch, const Body& body) const {
    const int64_t tasksPerShare = wholeTasks_ + (shares_ > 0 ? 2 : 0);
    const int64_t shares = std::max<int64_t>(shares_, 1);
    parallelTasks(shares * tasksPerShare, [&](int64_t task, int thread) {
      std::byte* own = scratch + thread * threadBytes();
      const int64_t first = blocks_ * (task / tasksPerShare) / shares;
      const int64_t whole = blocks_ * (task / tasksPerShare + 1) / shares - first - (shares_ > 0 ? 1 : 0);
      const int64_t turn = task % tasksPerShare;
      if (turn >= wholeTasks_) {
        const Block block = cut(blockAt(first + whole))[turn - wholeTasks_];
        if (block.rows > 0 && block.columns > 0) body(block, own);
        return;
      }
      for (int64_t i = whole * turn / wholeTasks_; i < whole * (turn + 1) / wholeTasks_; ++i)
        body(blockAt(first + i), own);
    });
  }

  /// Computes a block of any size.
  void multiply(const Block& block, ProductOperands& operands, std::byte* scratch) const;

  /// For a b that many products will read.
  int64_t packedFloats() const;
  void packAll(float* packed, Matrix b) const;

 private:
  /// The parts of a thread's scratch memory.
  enum Part : size_t { kPackedB, kPackedA, kFinishedStrip, kPartials, kGatheredB, kOwn, kParts };

  float* part(std::byte* scratch, Part which) const { return reinterpret_cast<float*>(scratch) + offsets_[which]; }
  void chooseBlocks();
  Block blockAt(int64_t index) const;
  std::array<Block, 2> cut(const Block& block) const;
  Matrix supplyA(const ProductOperands& operands, const Block& slice, int64_t row, float* buffer,
                 PrefetchList& upcoming) const;
  const float* supplyB(const ProductOperands& operands, const Block& slice, std::byte* scratch) const;
  void multiplyBlock(const Block& block, ProductOperands& operands, std::byte* scratch) const;

  Spec spec_;
  const TileRoutines& tiles_;
  int threads_;
  int64_t blockDepth_;
  int64_t blockRows_ = 0;
  int64_t blockColumns_ = 0;
  int64_t blocks_ = 0;
  int64_t shares_ = 0;      // Runs of blocks, each of which ends with one that is cut. 0 for one thread.
  int64_t wholeTasks_ = 1;  // In a share, before those two.
  int64_t sumStride_ = 0;
  int64_t finishedRows_ = 0;
  std::array<int64_t, kParts + 1> offsets_{};
};

}  // namespace onnxfit::cpu
