#include "compile/distribution.h"

#include <algorithm>

#include "base/error.h"
#include "comm/launch.h"
#include "options/table.h"

namespace onnxfit {
namespace {

std::string flagsOf(const Mesh& mesh) {
  return formatMessage("--replicas {} --tensor-parallel {} --pipeline {}", mesh.replicas, mesh.devices, mesh.stages);
}

/// Of the meshes of this many ranks, the one whose splits differ least from those wanted.
Mesh nearestMesh(const Mesh& wanted, int64_t ranks) {
  const auto distance = [&](const Mesh& mesh) {
    return std::abs(mesh.devices - wanted.devices) + std::abs(mesh.stages - wanted.stages);
  };
  Mesh best{.replicas = ranks};
  for (int64_t devices = 1; devices <= ranks; ++devices) {
    for (int64_t stages = 1; devices * stages <= ranks; ++stages) {
      const Mesh mesh{devices, ranks / devices / stages, stages};
      if (mesh.ranks() == ranks && distance(mesh) <= distance(best)) best = mesh;
    }
  }
  return best;
}

Mesh chooseMesh(const TrainOptions& options) {
  Mesh mesh{options.tensor_parallel, options.replicas.value_or(1), options.pipeline};
  if (mesh.ranks() > kMostRanks)
    reject("{} make {} ranks, and the most is {}", flagsOf(mesh), mesh.ranks(), kMostRanks);
  const std::optional<Launch> launch = findLaunch();
  if (launch && !options.replicas) mesh.replicas = std::max<int64_t>(launch->size / mesh.ranks(), 1);
  if (launch && mesh.splitsModel() && mesh.ranks() != launch->size) {
    reject("{} need {} ranks, but the launcher started {}. Start that many, or use {}.", flagsOf(mesh), mesh.ranks(),
           launch->size, flagsOf(nearestMesh(mesh, launch->size)));
  }
  return mesh;
}

Grouping chooseShardGroup(int64_t replicas, const ShardOptions& sharding) {
  const Grouping group{replicas, 1, sharding.shard_group.value_or(replicas)};
  if (group.isPossible()) return group;
  int64_t nearest = std::clamp<int64_t>(group.size, 1, replicas);
  while (replicas % nearest != 0) ++nearest;
  reject("--shard-group {} does not divide the {} replicas into equal groups. Try {}.", group.size, replicas, nearest);
}

}  // namespace

Distribution::Distribution(const TrainOptions& options)
    : mesh(chooseMesh(options)),
      level(ShardLevel(choiceIndex("shard", options.shard))),
      shardGroup(chooseShardGroup(mesh.replicas, options)),
      smallestSharded(options.shard_min_elements),
      bucketBytes(static_cast<int64_t>(options.bucket_mb * (1 << 20))) {}

bool Distribution::shards(ShardLevel from, const TensorType& type) const {
  return level >= from && shardGroup.size > 1 && type.size() >= smallestSharded;
}

}  // namespace onnxfit
