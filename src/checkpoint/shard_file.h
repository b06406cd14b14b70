// One replica's part of a checkpoint: a safetensors file with at most one piece of each tensor.
#pragma once

#include "base/file.h"
#include "checkpoint/manifest.h"
#include "data/arrays.h"

namespace onnxfit {

std::string shardFileName(int64_t rank);

/// Calls `read` for every tensor, and keeps none of the results. Returns the pieces that it wrote, by tensor.
/// It makes no file if every chunk is empty.
std::map<std::string, Piece> writeShardFile(const std::string& folder, int64_t rank,
                                            const std::map<std::string, TensorType>& tensors,
                                            const std::function<Chunk(const std::string& name)>& chunkOf,
                                            const std::function<Tensor(const std::string& name)>& read);

class ShardFile {
 public:
  explicit ShardFile(const std::string& path);

  /// Rejects a file whose header disagrees with the manifest about this piece. It reads no elements.
  void checkHolds(const std::string& name, const TensorType& whole, const Piece& piece) const;
  /// Rejects a piece that the file holds, but that does not match its checksum.
  void checkElements(const std::string& name, const Piece& piece) const;
  /// Checks the whole of a piece that the file holds, and copies its overlap with `wanted` into `result`.
  void copyOverlap(const std::string& name, const Piece& piece, Chunk wanted, Tensor& result) const;

 private:
  std::shared_ptr<const MappedFile> file_;
  ArrayFile arrays_;
};

}  // namespace onnxfit
