#include "backends/cpu/winograd_tiling.h"

#include <algorithm>

namespace onnxfit::cpu {

int64_t countTiles(const Shape& images) {
  return images[0] * ceilDiv(images[2], kTileSide) * ceilDiv(images[3], kTileSide);
}

WinogradTiling::WinogradTiling(const Node& node) : sliding_(node), isTurned_(node.op == Op::ConvInputGrad) {
  if (isTurned_) {
    std::swap(sliding_.inputShape, sliding_.outputShape);
    for (int64_t& padding : sliding_.padding) padding = kWindowSide - 1 - padding;
  }
  zeros_.resize(std::max(sources(), targets()));
}

Pixels WinogradTiling::patch(float* source, int64_t tile) {
  return square(source, sliding_.inputShape, tile, kPatchSide, sliding_.padding[0], sliding_.padding[1], zeros_.data());
}

Pixels WinogradTiling::tile(float* target, int64_t tile, float* outside) {
  return square(target, sliding_.outputShape, tile, kTileSide, 0, 0, outside != nullptr ? outside : zeros_.data());
}

Pixels WinogradTiling::square(float* images, const Shape& shape, int64_t tile, int side, int64_t up, int64_t left,
                              float* outside) const {
  const int64_t down = ceilDiv(sliding_.outputShape[2], kTileSide);
  const int64_t across = ceilDiv(sliding_.outputShape[3], kTileSide);
  const int64_t example = tile / across / down;
  const int64_t firstRow = tile / across % down * kTileSide - up;
  const int64_t firstColumn = tile % across * kTileSide - left;
  Pixels pixels;
  float** next = pixels.addresses.data();
  for (int64_t row = firstRow; row < firstRow + side; ++row) {
    for (int64_t column = firstColumn; column < firstColumn + side; ++column) {
      const bool isInside = row >= 0 && row < shape[2] && column >= 0 && column < shape[3];
      *next++ = isInside ? images + ((example * shape[2] + row) * shape[3] + column) * shape[1] : outside;
    }
  }
  return pixels;
}

WinogradTiling::Area WinogradTiling::areaOf(int64_t firstTile, int64_t tiles) const {
  const int64_t height = sliding_.outputShape[2];
  const int64_t width = sliding_.outputShape[3];
  const int64_t down = ceilDiv(height, kTileSide);
  const int64_t across = ceilDiv(width, kTileSide);
  const int64_t row = firstTile / across % down * kTileSide;
  const int64_t column = firstTile % across * kTileSide;
  return {(firstTile / across / down * height + row) * width + column, std::min<int64_t>(kTileSide, height - row),
          std::min(tiles * kTileSide, width - column), width};
}

Packing WinogradTiling::packing() const {
  const int64_t targetAxis = isTurned_ ? 1 : 0;
  const int64_t sourceAxis = 1 - targetAxis;
  const Shape channels = isTurned_ ? Shape{sources(), targets()} : Shape{targets(), sources()};
  const std::vector<Packing::Digit> digits = {{targetAxis, targets() / kBlock, kBlock},
                                              {sourceAxis, sources() / kBlock, kBlock},
                                              {2, kWindowSide, 1},
                                              {3, kWindowSide, 1},
                                              {sourceAxis, kBlock, 1},
                                              {targetAxis, kBlock, 1}};
  return {Box::whole(joined(channels, sliding_.window)), digits};
}

Spaced WinogradTiling::window(float* weights, int64_t source, int64_t target) const {
  constexpr int64_t kPlaces = int64_t{kWindowSide} * kWindowSide;
  constexpr int64_t kDistance = kBlock * kBlock;
  const int64_t block = target / kBlock * (sources() / kBlock) + source / kBlock;
  float* first = weights + block * kPlaces * kDistance + source % kBlock * kBlock + target % kBlock;
  return isTurned_ ? Spaced{first + (kPlaces - 1) * kDistance, -kDistance} : Spaced{first, kDistance};
}

}  // namespace onnxfit::cpu
