// Copies between any strides, of pieces that fit in the cache. Strides count elements.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

namespace onnxfit::cpu {

/// Where a tensor's part of a tile lies.
struct TileWindow {
  std::byte* data;
  int64_t rowStride;
  int64_t columnStride;
};

/// For elements of `width` bytes.
void copyTile(const TileWindow& to, const TileWindow& from, int64_t width, int64_t rows, int64_t columns);

/// Starts to bring a tile with contiguous rows or columns into the cache.
void prefetchTile(const TileWindow& tile, int64_t width, int64_t rows, int64_t columns);

struct CopyAxis {
  int64_t size;
  int64_t from;  ///< The stride in the source, as `to` is in the result.
  int64_t to;
};

/// The last of the `axes` is contiguous on one side at least. They are left in another order.
void copyFloats(float* to, const float* from, std::span<CopyAxis> axes);

}  // namespace onnxfit::cpu
