// The inner routines of matrix multiplication, in the best instruction set that the processor has.
#pragma once

#include <cstdint>
#include <span>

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
  /// Its rows or its columns are contiguous. With contiguous columns, a whole strip is read however few its rows.
  Matrix a;
  const float* packedB;
  int64_t rows;  ///< At most `TileRoutines::stripRows`.
  int64_t columns;
  int64_t depth;
  float* c;
  int64_t cStride;                 ///< Also that of `initial`.
  const float* initial = nullptr;  ///< Null stands for zeros. It may be `c`.
  std::span<const Upcoming> upcoming = {};
};

struct TileRoutines {
  static constexpr int kMostStripRows = 8;

  /// The tile that stays in registers.
  int64_t stripRows;
  int64_t panelColumns;

  /// Copies b into panels of `panelColumns`, each with its rows one after another and padded with zeros.
  void (*packPanels)(float* packed, Matrix b, int64_t depth, int64_t columns);
  /// Copies `a` into strips of `stripRows`, each column by column.
  void (*packStrips)(float* packed, Matrix a, int64_t rows, int64_t depth);
  /// Copies a block at any strides into rows that are `toStride` apart.
  void (*copyBlock)(float* to, int64_t toStride, Matrix from, int64_t rows, int64_t columns);
  void (*multiply)(const Strip& strip);
  /// Does nothing but multiply and add, and returns the number of operations. Its speed is the core's peak.
  int64_t (*spin)(int64_t rounds);

  int64_t packedSize(int64_t depth, int64_t columns) const {
    return depth * ((columns + panelColumns - 1) / panelColumns) * panelColumns;
  }
};

const TileRoutines& tileRoutines();

}  // namespace onnxfit::cpu
