// manifest.json: what a checkpoint holds, and which file has which elements.
#pragma once

#include "checkpoint/checkpoint.h"

namespace onnxfit {

inline constexpr std::string_view kManifestFile = "manifest.json";

/// A stretch of one tensor, in one shard file. It is never empty.
struct Piece {
  std::string file;
  Chunk chunk;
  uint64_t checksum = 0;
};

struct Manifest {
  CheckpointContents contents;
  /// Every tensor's pieces, in the order of their elements.
  std::map<std::string, std::vector<Piece>> pieces;
};

/// Whether these pieces, in this order, hold each element exactly once.
bool coverOnce(const std::vector<Piece>& pieces, int64_t elements);

std::string formatManifest(const Manifest& manifest);
/// Rejects a newer version and any damage. `path` is only for messages.
Manifest parseManifest(std::string_view text, const std::string& path);

}  // namespace onnxfit
