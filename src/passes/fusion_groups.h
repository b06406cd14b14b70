#pragma once

#include "passes/passes.h"

namespace onnxfit {

/// Which nodes run together, and when.
struct FusionGroups {
  struct Group {
    std::vector<const Node*> members;  ///< Empty once merged into another group.
    int position = 0;                  ///< The group runs where the node with this id stood.
  };
  static constexpr int kNone = -1;

  std::vector<Group> groups;
  std::vector<int> groupOf;  ///< By node id.
  /// By node id: the node is in no group, because every group that reads it computes it again.
  std::vector<bool> recomputed;
};

/// A matmul or a convolution reads whole tensors, so it can only stand first in a group.
constexpr bool leadsGroup(Op op) { return op == Op::MatMul || op == Op::Conv; }

FusionGroups findFusionGroups(const Graph& graph, const NodeTest& canFuse);

}  // namespace onnxfit
