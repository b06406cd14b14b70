#pragma once

#include "onnxfit/options.h"
#include "parallel/choose_splits.h"
#include "parallel/stages.h"

namespace onnxfit {

/// ZeRO's stages, in the order of `--shard`'s choices. Each includes those before it.
enum class ShardLevel { None, Optimizer, Gradients, Weights };

/// How a run is spread over ranks.
struct Distribution {
  /// Rejects a mesh that does not fit the launcher's job.
  explicit Distribution(const TrainOptions& options);

  /// Whether a tensor that is sharded from this level on is sharded in this run.
  bool shards(ShardLevel from, const TensorType& type) const;

  Mesh mesh;
  ShardLevel level;
  Grouping shardGroup;  ///< Of replicas.
  int64_t smallestSharded;
  int64_t bucketBytes;
  bool usesLibrary;  ///< The collectives of MPI or NCCL, and not the direct exchange.
  /// For a mesh that splits the model, once `divideModel` has chosen.
  SplitChoice layers;
  StagePlan stages;
};

}  // namespace onnxfit
