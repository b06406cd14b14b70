#pragma once

#include <functional>

#include "ir/collective.h"
#include "parallel/split.h"

namespace onnxfit {

/// How the replicas hold one tensor.
struct Placement {
  enum class Kind {
    Whole,   ///< Each has all of it.
    Split,   ///< Each has a part, cut along an axis.
    Summed,  ///< It is the sum of what the members of a group have.
    Shard,   ///< Each member of a group has its `chunkOf` the flattened tensor.
  };

  static Placement whole() { return {}; }
  static Placement split(Split split) { return {.kind = Kind::Split, .parts = std::move(split)}; }
  static Placement summed(const Grouping& group) { return {.kind = Kind::Summed, .group = group}; }
  static Placement shard(const Grouping& group) { return {.kind = Kind::Shard, .group = group}; }

  /// What this replica holds of a tensor.
  TensorType localType(const TensorType& type, int64_t replica) const;
  bool operator==(const Placement&) const = default;

  Kind kind = Kind::Whole;
  Split parts;
  Grouping group;
};

struct PartitionSpec {
  int64_t replica;
  Grouping shardGroup;
  /// For an Input or a State.
  std::function<Placement(Op leaf, const std::string& name, const TensorType&)> placeLeaf;
};

/// One replica's share of a graph that was written for the whole batch, with the collectives that keep its result.
///
/// Placements spread from the leaves and from Place nodes, by the rules of axis_rules.h. A node that no rule fits gets
/// whole operands: slow, but right. Outputs end up whole, and updates placed like their States. A sharded State is
/// gathered for whatever reads it other than through a Place: once for the nodes that the first root needs, and once
/// more for the rest, so that it is not held from the forward pass to the backward one.
///
/// The replicas' graphs may differ in their shapes, but never in their collectives. Those are marked with when they are
/// {due}, for `mergeCollectives`.
Graph partition(const Graph& graph, const PartitionSpec& spec);

}  // namespace onnxfit
