#include "checkpoint/checkpoint.h"

#include <mutex>

#include "base/error.h"
#include "checkpoint/escape.h"
#include "checkpoint/folder.h"
#include "checkpoint/shard_file.h"

namespace onnxfit {

struct Checkpoint::State {
  /// Opens the file on first use, since a replica needs few of a large job's files.
  const ShardFile& shardFile(const std::string& name) {
    const std::scoped_lock lock(mutex);
    return shardFiles.try_emplace(name, pathIn(path, name)).first->second;
  }

  std::string path;
  Manifest manifest;
  std::mutex mutex;  ///< Replicas that are threads may share a checkpoint.
  std::map<std::string, ShardFile> shardFiles;
};

Checkpoint::Checkpoint(const std::string& path) : state_(std::make_shared<State>()) {
  const std::string manifestPath = pathIn(path, kManifestFile);
  const auto file = mapCheckpointFile(manifestPath);
  state_->path = path;
  state_->manifest = parseManifest(asText(file->bytes()), manifestPath);
}

std::optional<Checkpoint> Checkpoint::newestIn(const std::string& folder) {
  const std::vector<SavedStep> saved = savedStepsIn(folder);
  if (saved.empty()) return std::nullopt;
  const Checkpoint newest(saved.front().path);
  // A checkpoint whose folder has the wrong step's name could hide those that the resumed run saves.
  if (const int64_t step = newest.contents().position.step; step != saved.front().step) {
    reject("{}: this is the checkpoint of step {}. Give its folder that number again.", newest.path(), step);
  }
  return newest;
}

std::vector<std::string> Checkpoint::setAsideDamagedIn(const std::string& folder) {
  const std::vector<SavedStep> saved = savedStepsIn(folder);
  std::vector<DamagedCheckpoint> damage;
  for (const SavedStep& candidate : saved) {
    try {
      Checkpoint(candidate.path).checkAllPieces();
      break;
    } catch (const DamagedCheckpoint& found) {
      damage.push_back(found);
    }
    if (damage.size() == saved.size()) throw DamagedCheckpoint(damage.front());
  }
  std::vector<std::string> reports;
  for (size_t i = 0; i < damage.size(); ++i) {
    reports.push_back(fmt::format("{}. It is set aside as {}.", damage[i].finding(), setAside(folder, saved[i])));
  }
  return reports;
}

void Checkpoint::checkAllPieces() const {
  for (const auto& [name, pieces] : state_->manifest.pieces) {
    for (const Piece& piece : pieces) {
      const ShardFile& file = state_->shardFile(piece.file);
      file.checkHolds(name, contents().tensors.at(name), piece);
      file.checkElements(name, piece);
    }
  }
}

const std::string& Checkpoint::path() const { return state_->path; }
const CheckpointContents& Checkpoint::contents() const { return state_->manifest.contents; }

Tensor Checkpoint::read(const std::string& name, Chunk chunk) const {
  if (!contents().tensors.contains(name)) {
    reject("{}: the checkpoint has no tensor \"{}\". Resume with the model and the options that saved it.", path(),
           percentEscaped(name));
  }
  const TensorType& whole = contents().tensors.at(name);
  if (chunk.first < 0 || chunk.count < 0 || chunk.count > whole.size() - chunk.first) {
    fail("\"{}\", {}, has no {} elements from {} on", percentEscaped(name), toString(whole), chunk.count, chunk.first);
  }
  if (chunk.count == 0) return Tensor({whole.dtype, {0}});

  // Check the manifest's sizes against the files before allocating anything of those sizes.
  std::vector<const Piece*> needed;
  for (const Piece& piece : state_->manifest.pieces.at(name)) {
    if (piece.chunk.first >= chunk.first + chunk.count) break;
    if (piece.chunk.first + piece.chunk.count <= chunk.first) continue;
    state_->shardFile(piece.file).checkHolds(name, whole, piece);
    needed.push_back(&piece);
  }
  Tensor result({whole.dtype, {chunk.count}});
  for (const Piece* piece : needed) state_->shardFile(piece->file).copyOverlap(name, *piece, chunk, result);
  return result;
}

}  // namespace onnxfit
