#pragma once

#include "layout/weight_layout.h"
#include "parallel/placement.h"

namespace onnxfit {

/// What one rank has of a State: its device's part, in that part's layout, and of that perhaps only a shard.
struct ShardSpec {
  bool isHeld = true;  ///< False on all stages but one.
  /// Of the ranks that hold the same elements, the first answers for them.
  bool answers = true;
  std::optional<Split> split;
  int64_t device = 0;
  bool isShard = false;
  WeightLayout layout;
  TensorType type;  ///< As the graphs declare it.
  Chunk chunk;      ///< Of the stored order.

  /// Whether `chunk` is also a stretch of the whole tensor in logical order.
  bool isStretch() const { return !split && layout.isRowMajor(); }
  bool storesAlike(const ShardSpec& other) const {
    return isHeld == other.isHeld && split == other.split && device == other.device && type == other.type &&
           chunk.first == other.chunk.first && layout.storesAlike(other.layout);
  }
};

/// The whole, logical tensor, from the elements of each rank that answers for some. None if there are no `vectors`.
Tensor assemble(const TensorType& type, const std::vector<ShardSpec>& specs, const std::vector<Tensor>& vectors);

}  // namespace onnxfit
