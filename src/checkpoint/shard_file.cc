#include "checkpoint/shard_file.h"

#include <algorithm>
#include <cstring>

#include "base/checksum.h"
#include "base/error.h"
#include "checkpoint/escape.h"
#include "checkpoint/folder.h"
#include "data/safetensors.h"

namespace onnxfit {
namespace {

/// A whole tensor keeps its shape, so that other tools can use a file from one replica as it is.
TensorType storedType(const TensorType& whole, Chunk chunk) {
  return chunk.count == whole.size() ? whole : TensorType{whole.dtype, {chunk.count}};
}

}  // namespace

std::string shardFileName(int64_t rank) { return fmt::format("rank-{:05}.safetensors", rank); }

std::map<std::string, Piece> writeShardFile(const std::string& folder, int64_t rank,
                                            const std::map<std::string, TensorType>& tensors,
                                            const std::function<Chunk(const std::string& name)>& chunkOf,
                                            const std::function<Tensor(const std::string& name)>& read) {
  std::map<std::string, Piece> pieces;
  std::map<std::string, TensorType> storedTypes;
  for (const auto& [name, type] : tensors) {
    const Chunk chunk = chunkOf(name);
    if (chunk.count == 0) continue;
    pieces[name] = {shardFileName(rank), chunk};
    storedTypes[percentEscaped(name)] = storedType(type, chunk);
  }
  std::optional<SafetensorsWriter> writer;
  if (!pieces.empty()) writer.emplace(pathIn(folder, shardFileName(rank)), storedTypes);
  for (const auto& [name, type] : tensors) {
    const Tensor elements = read(name);
    if (!pieces.contains(name)) continue;
    Piece& piece = pieces.at(name);
    const std::string key = percentEscaped(name);
    if (elements.dtype() != type.dtype || elements.size() != piece.chunk.count) {
      fail("cannot save {} as {} elements of \"{}\", {}", toString(elements.type()), piece.chunk.count, key,
           toString(type));
    }
    if (!elements.allFinite()) {
      reject("\"{}\" has values that are not finite, so no checkpoint was saved. Try a lower --lr, or --clip-norm.",
             key);
    }
    piece.checksum = checksum(elements.bytes());
    writer->write(key, elements.bytes());
  }
  if (writer) writer->commit();
  return pieces;
}

ShardFile::ShardFile(const std::string& path) : file_(mapCheckpointFile(path)), arrays_{.path = path} {
  try {
    readSafetensors(file_, arrays_);
  } catch (const UserError&) {
    rejectDamagedFile(path, "the file is cut short or its header is broken");
  }
}

void ShardFile::checkHolds(const std::string& name, const TensorType& whole, const Piece& piece) const {
  const std::string key = percentEscaped(name);
  const TensorType expected = storedType(whole, piece.chunk);
  if (!arrays_.arrays.contains(key) || arrays_.arrays.at(key).type() != expected) {
    rejectDamagedFile(arrays_.path, fmt::format("the file has no \"{}\" of type {}", key, toString(expected)));
  }
}

void ShardFile::checkElements(const std::string& name, const Piece& piece) const {
  const std::string key = percentEscaped(name);
  if (checksum(arrays_.arrays.at(key).bytes()) != piece.checksum) {
    rejectDamagedFile(arrays_.path, fmt::format("\"{}\" does not match its checksum", key));
  }
  file_->releasePages();
}

void ShardFile::copyOverlap(const std::string& name, const Piece& piece, Chunk wanted, Tensor& result) const {
  checkElements(name, piece);
  const Tensor& stored = arrays_.arrays.at(percentEscaped(name));
  const int64_t begin = std::max(wanted.first, piece.chunk.first);
  const int64_t end = std::min(wanted.first + wanted.count, piece.chunk.first + piece.chunk.count);
  const int64_t width = byteSize(stored.dtype());
  std::memcpy(result.data() + (begin - wanted.first) * width, stored.data() + (begin - piece.chunk.first) * width,
              (end - begin) * width);
  file_->releasePages();
}

}  // namespace onnxfit
