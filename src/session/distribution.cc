#include "session/distribution.h"

#include <algorithm>

#include "base/error.h"
#include "comm/launch.h"

namespace onnxfit {
namespace {

ShardLevel parseLevel(const std::string& name) {
  if (name == "none") return ShardLevel::None;
  if (name == "optimizer") return ShardLevel::Optimizer;
  if (name == "gradients") return ShardLevel::Gradients;
  if (name == "weights") return ShardLevel::Weights;
  reject("--shard must be none, optimizer, gradients or weights, not \"{}\"", name);
}

Grouping chooseShardGroup(const CommonOptions& options, const ShardOptions& sharding) {
  constexpr int64_t kMostReplicas = 1 << 16;
  const int64_t replicas = options.replicas.value_or(findLaunch().value_or(Launch{0, 1}).size);
  if (replicas < 1 || replicas > kMostReplicas) reject("--replicas must be from 1 to {}", kMostReplicas);
  const Grouping group{replicas, 1, sharding.shard_group.value_or(replicas)};
  if (group.isPossible()) return group;
  int64_t nearest = std::clamp<int64_t>(group.size, 1, replicas);
  while (replicas % nearest != 0) ++nearest;
  reject("--shard-group {} does not divide the {} replicas into equal groups. Try {}.", group.size, replicas, nearest);
}

int64_t bucketBytesFor(double mebibytes) {
  constexpr double kMostMebibytes = 1e9;
  if (!(mebibytes >= 0 && mebibytes <= kMostMebibytes)) reject("--bucket-mb must be from 0 to {}", kMostMebibytes);
  return static_cast<int64_t>(mebibytes * (1 << 20));
}

}  // namespace

Distribution::Distribution(const CommonOptions& options, const ShardOptions& sharding)
    : level(parseLevel(sharding.shard)),
      shardGroup(chooseShardGroup(options, sharding)),
      smallestSharded(sharding.shard_min_elements),
      bucketBytes(bucketBytesFor(options.bucket_mb)) {
  if (smallestSharded < 0) reject("--shard-min-elements must not be negative");
}

Distribution Distribution::seenFrom(int64_t other) const {
  Distribution theirs = *this;
  theirs.replica = other;
  return theirs;
}

bool Distribution::shards(ShardLevel from, const TensorType& type) const {
  return level >= from && shardGroup.size > 1 && type.size() >= smallestSharded;
}

}  // namespace onnxfit
