#pragma once

#include "backends/cpu/threads.h"
#include "backends/cpu/tile_program.h"

namespace onnxfit::cpu {

/// Runs a TileProgram over every element of a shape, in parallel, in the order that suits the tensors' strides.
class TiledLoop {
 public:
  /// `strides` has an entry for each stream. A sum's are 0 along the axes that it reduces, and gapless otherwise.
  TiledLoop(TileProgram program, const Shape& shape, const std::vector<Ints>& strides, int threads);

  int64_t scratchBytes() const;
  void run(std::byte* const* streams, std::byte* scratch) const;

 private:
  /// Axes that every stream crosses at an even pace are merged into one.
  struct Axis {
    int64_t size;
    Ints strides;  ///< By stream.
  };

  void chooseAxes(const Shape& shape, const std::vector<Ints>& strides);
  void chooseTasks();
  void runTask(int64_t task, std::byte* const* streams, double* sums, std::byte* frameScratch) const;
  template <class Body>
  void forEachPartOfSums(const Body& body) const;
  void finishSums(std::byte* const* streams, const double* sums, int64_t first, int64_t end) const;

  TileProgram program_;
  int threads_;
  std::vector<Axis> axes_;  // At least two: the last are a tile's rows and columns.
  int64_t tileRows_ = 1;
  int64_t tileColumns_ = 1;
  Ints tileCounts_;  // By axis.
  /// A task is a run of whole items, and an item a run of this many tiles.
  int64_t tilesPerItem_ = 1;
  Partition partition_;
  std::vector<size_t> stridedStreams_;  // Whose tiles are too scattered for the processor to foresee.
  std::vector<size_t> sumStreams_;
  int64_t sumSize_ = 0;
  /// Either tasks add into different elements of one copy of the sums, or each has a copy of its own.
  int64_t sumCopies_ = 1;
};

}  // namespace onnxfit::cpu
