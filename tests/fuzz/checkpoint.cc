// A manifest, the byte 1 and a shard file; or else an adapter.
#include "checkpoint/adapter.h"
#include "checkpoint/shard_file.h"
#include "support.h"

namespace onnxfit::fuzz {
namespace {

void readCheckpoint(std::string_view manifestText, std::string_view shardText) {
  const Manifest manifest = parseManifest(manifestText, "manifest.json");
  const ShardFile shard(scratchFile("shard.safetensors", asSafetensors(shardText)));
  for (const auto& [name, type] : manifest.contents.tensors) {
    for (const Piece& piece : manifest.pieces.at(name)) {
      if (piece.file.find('/') != std::string::npos) fail("{} leads out of the folder", piece.file);
      shard.checkHolds(name, type, piece);
      const Chunk wanted{piece.chunk.first + piece.chunk.count / 2, piece.chunk.count};
      Tensor result({type.dtype, {wanted.count}});
      shard.copyOverlap(name, piece, wanted, result);
    }
  }
}

void readAdapter(std::string_view text) {
  const std::string path = scratchFile("adapter.safetensors", asSafetensors(text));
  for (const auto& [name, tensor] : Adapter::read(path, MappedFile::open(path)).tensors) useArray(tensor);
}

}  // namespace

void testInput(std::string_view input) {
  const size_t end = input.find('\1');
  if (!input.starts_with("{\"checksum\"") || end == std::string_view::npos) return readAdapter(input);
  readCheckpoint(input.substr(0, end), input.substr(end + 1));
}

}  // namespace onnxfit::fuzz
