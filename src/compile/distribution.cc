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
  if (!findLaunch()) return mesh;
  const int64_t started = jobCommunicator().size();
  if (!options.replicas) mesh.replicas = std::max<int64_t>(started / mesh.ranks(), 1);
  if (mesh.splitsModel() && mesh.ranks() != started) {
    reject("{} need {} ranks, but the launcher started {}. Start that many, or use {}.", flagsOf(mesh), mesh.ranks(),
           started, flagsOf(nearestMesh(mesh, started)));
  }
  return mesh;
}

bool choosesLibrary(const TrainOptions& options, const Mesh& mesh) {
  constexpr int64_t kMostDirectRanks = 16;
  if (options.collectives != "auto") return options.collectives == "library";
  return options.device == "cuda" || mesh.ranks() > kMostDirectRanks || (findLaunch() && jobSpansMachines());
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
      bucketBytes(static_cast<int64_t>(options.bucket_mb * (1 << 20))),
      usesLibrary(choosesLibrary(options, mesh)) {}

bool Distribution::shards(ShardLevel from, const TensorType& type) const {
  return level >= from && shardGroup.size > 1 && type.size() >= smallestSharded;
}

}  // namespace onnxfit
