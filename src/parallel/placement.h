// How the devices along one axis of the mesh hold a tensor, and how they can compute a node.
#pragma once

#include "ir/collective.h"
#include "parallel/split.h"

namespace onnxfit {

struct Placement {
  enum class Kind {
    Whole,   ///< Each device has all of the tensor.
    Split,   ///< Each device has a part, cut along an axis.
    Summed,  ///< Each member of a group has a partial sum of the tensor.
    Shard,   ///< Each member of a group has its `chunkOf` the flattened tensor.
  };

  static Placement whole() { return {}; }
  static Placement split(Split split) { return {.kind = Kind::Split, .parts = std::move(split)}; }
  static Placement summed(const Grouping& group) { return {.kind = Kind::Summed, .group = group}; }
  static Placement shard(const Grouping& group) { return {.kind = Kind::Shard, .group = group}; }

  bool isSplit() const { return kind == Kind::Split; }
  bool isSummed() const { return kind == Kind::Summed; }
  /// What one device holds of a tensor.
  TensorType localType(const TensorType& type, int64_t device) const;
  bool operator==(const Placement&) const = default;

  Kind kind = Kind::Whole;
  Split parts;
  Grouping group;
};

using Placements = std::vector<Placement>;

/// A way to compute a node on every device.
struct Strategy {
  Placements operands;
  Placements results;

  static Strategy alike(const Node& node, const Placement& placement);
  /// The types of one device's results.
  Types localTypes(const Node& node, int64_t device) const;
};

enum class Side { Operand, Result };

/// The strategy that has one of a node's operands, or one of its results, split like this.
std::optional<Strategy> splitStrategy(const Node& node, Side side, size_t position, const Split& split);

}  // namespace onnxfit
