#pragma once

#include "ir/collective.h"
#include "onnxfit/options.h"

namespace onnxfit {

/// Each level includes those before it.
enum class ShardLevel { None, Optimizer, Gradients, Weights };

/// How a run is spread over replicas, as one of them sees it.
struct Distribution {
  /// For replica 0. Checks the options.
  explicit Distribution(const CommonOptions& options, const ShardOptions& sharding = {});

  int64_t replicas() const { return shardGroup.replicas; }
  Distribution seenFrom(int64_t other) const;
  /// Whether a tensor that is sharded from this level on is sharded in this run.
  bool shards(ShardLevel from, const TensorType& type) const;

  int64_t replica = 0;
  ShardLevel level;
  Grouping shardGroup;
  int64_t smallestSharded;
  int64_t bucketBytes;
};

}  // namespace onnxfit
