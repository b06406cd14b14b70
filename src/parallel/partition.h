#pragma once

#include <functional>

#include "parallel/mesh.h"
#include "parallel/placement.h"

namespace onnxfit {

/// Gives the placement of an Input or a State.
using PlaceLeaf = std::function<Placement(Op leaf, const std::string& name, const TensorType&)>;

struct PartitionSpec {
  int64_t replica;
  Grouping shardGroup;
  PlaceLeaf placeLeaf;
  /// The groupings above count replicas. In a split model, the mesh maps them to the ranks that hold this part.
  Mesh mesh;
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

/// One device's share of a Scan.
struct LoopShare {
  Strategy strategy;
  Graph body;
};

/// Spreads the operands' splits through the body. Nothing if the devices would have to communicate in each turn.
std::optional<LoopShare> shareOfLoop(const Node& node, Placements operands, int64_t device, int64_t devices);

}  // namespace onnxfit
