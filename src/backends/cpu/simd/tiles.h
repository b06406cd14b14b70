// The inner routines of matrix multiplication, in the best instruction set that the processor has.
#pragma once

#include <cstdint>
#include <span>

#include "backends/cpu/processor.h"

namespace onnxfit::cpu {

struct Matrix {
  const float* data;
  int64_t rowStride;
  int64_t columnStride;

  const float* at(int64_t row, int64_t column) const { return data + row * rowStride + column * columnStride; }
  Matrix from(int64_t row, int64_t column) const { return {at(row, column), rowStride, columnStride}; }
  Matrix transposed() const { return {data, columnStride, rowStride}; }
};

/// Memory that will be needed soon. It is fetched into the cache a little at a time between the multiplications,
/// where the wait costs nothing.
struct Upcoming {
  const float* start;
  int64_t floats;
};

/// c = initial + a b, for a strip of a few rows.
struct Strip {
  /// Its rows or its columns are contiguous. With contiguous columns, a whole strip is read however few its rows, and
  /// for pairs it must come from `stripOf`.
  Matrix a;
  const float* packedB;
  int64_t rows;  ///< At most `TileRoutines::stripRows`.
  int64_t columns;
  int64_t depth;
  float* c;
  int64_t cStride;                 ///< Also that of `initial`.
  const float* initial = nullptr;  ///< Null stands for zeros. It may be `c`.
  std::span<const Upcoming> upcoming = {};
  /// To multiply by only some of the rows that were packed: the first, which is even, and the number of all.
  int64_t firstStep = 0;
  int64_t packedDepth = 0;
};

struct TileRoutines {
  static constexpr int kMostStripRows = 8;
  /// Rows of a transposed `a` that are packed together: whole cache lines, and whole strips.
  static constexpr int64_t kGroupRows = 48;

  /// The tile that stays in registers.
  int64_t stripRows;
  int64_t panelColumns;
  bool multipliesPairs;  ///< Of 16-bit numbers. The depth is then at most kDeepestBlock.

  /// Copies b into panels of `panelColumns`, each with its rows one after another and padded with zeros.
  void (*packPanels)(float* packed, Matrix b, int64_t depth, int64_t columns);
  /// Copies a group of rows of `a`, for `stripOf`.
  void (*packStrips)(float* packed, Matrix a, int64_t rows, int64_t depth);
  /// Copies a block at any strides into rows that are `toStride` apart.
  void (*copyBlock)(float* to, int64_t toStride, Matrix from, int64_t rows, int64_t columns);
  /// The same for contiguous rows. It may write zeros for up to a vector beyond each.
  void (*copyRows)(float* to, int64_t toStride, Matrix from, int64_t rows, int64_t columns);
  /// Adds contiguous rows, one after another, to rows that may overlap.
  void (*addRows)(float* to, int64_t toStride, Matrix from, int64_t rows, int64_t columns);
  void (*multiply)(const Strip& strip);
  /// Does nothing but multiply and add, and returns the number of operations. Its speed is the core's peak.
  int64_t (*spin)(int64_t rounds);

  int64_t packedSize(int64_t depth, int64_t columns) const {
    return (multipliesPairs ? 1 + ceilDiv(depth, 2) : depth) * roundUp(columns, panelColumns);
  }

  Matrix stripOf(const float* packed, int64_t row, int64_t depth) const {
    return multipliesPairs ? Matrix{packed + row, 1, kGroupRows} : Matrix{packed + row * depth, 1, stripRows};
  }
};

const TileRoutines& tileRoutines();
/// Those of float32, if the processor has no instructions for these factors.
const TileRoutines& tileRoutines(Factors factors, const Processor& features = processor());

}  // namespace onnxfit::cpu
