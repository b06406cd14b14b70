#pragma once

#include <array>

#include "backends/cpu/simd/loops.h"
#include "backends/cpu/tile_copy.h"
#include "runtime/backend.h"

namespace onnxfit::cpu {

/// Elementwise work as a short program of precompiled vector loops, run on tiles that fit in the L1 cache. So a fused
/// group touches memory once, and needs no compiler on the user's machine.
class TileProgram {
 public:
  /// The kernel's node must be an elementwise one, a Copy, a ReduceSum, or a Fused one. The program's streams are the
  /// node's operands and results. Where a body starts with a matmul, stream 0 stands for the product and stream 1 is
  /// unused. The stream of a sum is an array of doubles to add into.
  explicit TileProgram(const KernelSpec& spec);
  /// Copies stream 0 to stream 1.
  explicit TileProgram(DType dtype);

  static bool canRun(const Node& node);

  size_t streamCount() const { return streams_.size(); }
  /// The streams that have memory of their own: not broadcasts, not sums, and not results that are written over an
  /// operand.
  const std::vector<size_t>& fetchedStreams() const { return fetchedStreams_; }
  bool isSum(size_t stream) const { return streams_[stream].isSum; }
  int64_t elementBytes(size_t stream) const { return streams_[stream].isSum ? 8 : streams_[stream].width; }
  /// The most elements that a tile may have.
  int64_t tileSize() const { return tileSize_; }

  /// One thread's registers, in scratch memory.
  class Frame {
   public:
    Frame(const TileProgram& program, std::byte* scratch);

    /// To be set for each stream before `run`.
    TileWindow& window(size_t stream) { return windows_[stream]; }
    /// With `fetchAhead`, the memory that follows each contiguous window is prefetched along the way.
    void run(int64_t rows, int64_t columns, bool fetchAhead = false);

   private:
    /// What an operand's register holds, so that a broadcast operand is not expanded again for every tile.
    struct Loaded {
      const std::byte* data;
      int64_t rows;
      int64_t columns;
    };

    std::byte* registerOf(int slot) const;
    void compute(int64_t rows, int64_t columns, bool fetchAhead);

    const TileProgram& program_;
    std::byte* registers_;
    TileWindow* windows_;
    Loaded* loaded_;
    std::byte** slots_;
  };
  int64_t frameBytes() const;

 private:
  /// Every value has a slot, which points either at its register or straight into its tensor.
  struct Instruction {
    Loop loop;
    int result;
    std::array<int, 3> operands;
  };
  struct Stream {
    int slot = -1;
    int64_t width = 0;
    bool isResult = false;
    bool isSum = false;
    bool isDirect = false;  ///< A result that its instruction may write straight into the tensor.
    bool isScalar = false;  ///< An operand that is one number, which its readers take as a scalar.
  };

  void translate(const Graph& body, const KernelSpec& spec);
  void allocateRegisters(const std::vector<int64_t>& widths, const std::vector<int>& lastUse);

  std::vector<Stream> streams_;
  std::vector<size_t> fetchedStreams_;
  std::vector<Instruction> instructions_;
  Ints registerOffsets_;  // By slot.
  int64_t registerBytes_ = 0;
  int64_t tileSize_ = 0;
  int64_t fetchShare_ = 0;  // The elements of the next tile that each instruction prefetches.
  Accumulate accumulate_ = findAccumulate();
};

/// The matmul that a Fused node's body starts with, if any.
const Node* leadingMatMul(const Node& node);

}  // namespace onnxfit::cpu
