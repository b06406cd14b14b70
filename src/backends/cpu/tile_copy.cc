#include "backends/cpu/tile_copy.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "backends/cpu/simd/tiles.h"

namespace onnxfit::cpu {
namespace {

template <class T>
void copyElements(TileWindow to, TileWindow from, int64_t rows, int64_t columns) {
  // A loop along very short rows would cost more than its elements.
  if (columns <= 4 && rows > columns) {
    std::swap(to.rowStride, to.columnStride);
    std::swap(from.rowStride, from.columnStride);
    std::swap(rows, columns);
  }
  for (int64_t row = 0; row < rows; ++row) {
    T* target = reinterpret_cast<T*>(to.data) + row * to.rowStride;
    const T* source = reinterpret_cast<const T*>(from.data) + row * from.rowStride;
    if (to.columnStride == 1 && from.columnStride == 1) {
      std::memmove(target, source, columns * sizeof(T));
    } else if (to.columnStride == 1 && from.columnStride == 0) {
      const T value = *source;
#pragma omp simd
      for (int64_t column = 0; column < columns; ++column) target[column] = value;
    } else {
      for (int64_t column = 0; column < columns; ++column) {
        target[column * to.columnStride] = source[column * from.columnStride];
      }
    }
  }
}

/// The last two axes are a tile's.
void copyTiles(float* to, const float* from, std::span<const CopyAxis> axes) {
  if (axes.size() == 2) {
    return copyTile({reinterpret_cast<std::byte*>(to), axes[0].to, axes[1].to},
                    {reinterpret_cast<std::byte*>(const_cast<float*>(from)), axes[0].from, axes[1].from}, sizeof(float),
                    axes[0].size, axes[1].size);
  }
  for (int64_t i = 0; i < axes[0].size; ++i) copyTiles(to + i * axes[0].to, from + i * axes[0].from, axes.subspan(1));
}

}  // namespace

void copyTile(const TileWindow& to, const TileWindow& from, int64_t width, int64_t rows, int64_t columns) {
  // Short rows take less time than a call for each.
  const bool suitsVectors = (from.rowStride == 1 && from.columnStride > 1) || columns < 64;
  if (width == sizeof(float) && to.columnStride == 1 && suitsVectors) {
    return tileRoutines().copyBlock(reinterpret_cast<float*>(to.data), to.rowStride,
                                    {reinterpret_cast<const float*>(from.data), from.rowStride, from.columnStride},
                                    rows, columns);
  }
  if (width == sizeof(float) && to.rowStride == 1 && to.columnStride > 1 && from.columnStride == 1) {
    return tileRoutines().copyBlock(reinterpret_cast<float*>(to.data), to.columnStride,
                                    {reinterpret_cast<const float*>(from.data), 1, from.rowStride}, columns, rows);
  }
  switch (width) {
    case 1: return copyElements<uint8_t>(to, from, rows, columns);
    case 2: return copyElements<uint16_t>(to, from, rows, columns);
    case 4: return copyElements<uint32_t>(to, from, rows, columns);
    default: return copyElements<uint64_t>(to, from, rows, columns);
  }
}

void prefetchTile(const TileWindow& tile, int64_t width, int64_t rows, int64_t columns) {
  constexpr int64_t kLineBytes = 64;
  const int64_t stride = (tile.columnStride == 1 ? tile.rowStride : tile.columnStride) * width;
  if (tile.columnStride != 1) std::swap(rows, columns);
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t at = columns * width - 1; at >= 0; at -= kLineBytes)
      __builtin_prefetch(tile.data + row * stride + at, 0, 2);
  }
}

void copyFloats(float* to, const float* from, std::span<CopyAxis> axes) {
  CopyAxis& columns = axes.back();
  const std::span<CopyAxis> outer = axes.first(axes.size() - 1);
  for (auto axis = outer.rbegin(); axis != outer.rend(); ++axis) {
    if (axis->from == columns.size * columns.from && axis->to == columns.size * columns.to)
      columns.size *= std::exchange(axis->size, 1);
  }
  // Memory is walked in order, and a transposition has both of its axes in the tile.
  std::ranges::sort(outer, std::greater(), [](const CopyAxis& axis) {
    return axis.size == 1 ? INT64_MAX : std::min(std::abs(axis.from), std::abs(axis.to));
  });
  copyTiles(to, from, axes);
}

}  // namespace onnxfit::cpu
