#pragma once

#include "onnxfit/options.h"
#include "parallel/choose_splits.h"
#include "parallel/stages.h"

namespace onnxfit {

/// Each level includes those before it.
enum class ShardLevel { None, Optimizer, Gradients, Weights };

/// How a run is spread over ranks, as one of them sees it.
struct Distribution {
  /// For rank 0. Checks the options.
  explicit Distribution(const CommonOptions& options, const ShardOptions& sharding = {});

  int64_t replicas() const { return mesh.replicas; }
  Mesh::Position position() const { return mesh.positionOf(rank); }
  Distribution seenFrom(int64_t other) const;
  /// Whether a tensor that is sharded from this level on is sharded in this run.
  bool shards(ShardLevel from, const TensorType& type) const;

  int64_t rank = 0;
  Mesh mesh;
  ShardLevel level;
  Grouping shardGroup;  ///< Of replicas.
  int64_t smallestSharded;
  int64_t bucketBytes;
  /// For a mesh that splits the model, once `divideModel` has chosen.
  SplitChoice layers;
  StagePlan stages;
};

}  // namespace onnxfit
