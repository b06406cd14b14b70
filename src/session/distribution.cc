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

constexpr int64_t kMostRanks = 1 << 16;

std::string flagsOf(const Mesh& mesh) {
  return fmt::format("--replicas {} --tensor-parallel {} --pipeline {}", mesh.replicas, mesh.devices, mesh.stages);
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

Mesh chooseMesh(const CommonOptions& options, const ShardOptions& sharding) {
  Mesh mesh{sharding.tensor_parallel, options.replicas.value_or(1), sharding.pipeline};
  for (const auto& [flag, count] :
       {std::pair("--replicas", mesh.replicas), {"--tensor-parallel", mesh.devices}, {"--pipeline", mesh.stages}}) {
    if (count < 1 || count > kMostRanks) reject("{} must be from 1 to {}", flag, kMostRanks);
  }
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

int64_t bucketBytesFor(double mebibytes) {
  constexpr double kMostMebibytes = 1e9;
  if (!(mebibytes >= 0 && mebibytes <= kMostMebibytes)) reject("--bucket-mb must be from 0 to {}", kMostMebibytes);
  return static_cast<int64_t>(mebibytes * (1 << 20));
}

}  // namespace

Distribution::Distribution(const CommonOptions& options, const ShardOptions& sharding)
    : mesh(chooseMesh(options, sharding)),
      level(parseLevel(sharding.shard)),
      shardGroup(chooseShardGroup(mesh.replicas, sharding)),
      smallestSharded(sharding.shard_min_elements),
      bucketBytes(bucketBytesFor(options.bucket_mb)) {
  if (smallestSharded < 0) reject("--shard-min-elements must not be negative");
}

Distribution Distribution::seenFrom(int64_t other) const {
  Distribution theirs = *this;
  theirs.rank = other;
  return theirs;
}

bool Distribution::shards(ShardLevel from, const TensorType& type) const {
  return level >= from && shardGroup.size > 1 && type.size() >= smallestSharded;
}

}  // namespace onnxfit
